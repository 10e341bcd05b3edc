"""The time of a whole training step: float, torch's int8 QAT, and ours."""

import argparse
import copy
import time
import warnings
from collections.abc import Callable

import networks
import timing
import torch
import torch.ao.quantization as ao
from torch import Tensor, nn

import nuq_observers as nuq

Batch = tuple[Tensor, Tensor]
PEER = "torch's default int8 QAT"


def workload(name: str, arguments: argparse.Namespace) -> tuple[nn.Module, Callable[[], Batch]]:
    """A network with random weights, and what makes its batches."""
    on_gpu, tiny = arguments.device == "cuda", arguments.tiny
    if name == "llama":
        model, shape = networks.llama(*(32, 1) if tiny else (1024, 8)), (2, 8) if tiny else (8, 512)
        return model, lambda: (torch.randint(1000, shape), torch.randint(1000, shape))
    batch = arguments.batch or (2 if tiny else 64 if on_gpu else 8)
    size = arguments.size or (32 if tiny else 224 if on_gpu else 128)
    model = networks.resnet18() if name == "resnet18" else networks.resnet50(tiny)
    return model, lambda: (torch.randn(batch, 3, size, size), torch.randint(1000, (batch,)))


def contenders(model: nn.Module) -> dict[str, nn.Module]:
    observer = nuq.OptimalObserver.with_args(bits=4)
    ours = nuq.qconfig(observer.with_args(axis=0), observer.with_args(momentum=0.05), qat=True)
    qconfigs = {PEER: ao.get_default_qat_qconfig(), "W4A4": ours}
    models = {"float32": model}
    for name, qconfig in qconfigs.items():  # The same flow, so both quantize the same tensors.
        models[name] = copy.deepcopy(model)
        models[name].qconfig = qconfig
        for table in (m for m in models[name].modules() if isinstance(m, nn.Embedding)):
            table.qconfig = None
        ao.prepare_qat(models[name], inplace=True)
    return models | {"W4A4 through `nuq.prepare_qat`": nuq.prepare_qat(model, ours)}


def step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch) -> float:
    wait = torch.cuda.synchronize if batch[0].is_cuda else lambda: None
    wait()
    start = time.perf_counter()
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten()).backward()
    optimizer.step()
    wait()
    return time.perf_counter() - start


def launches(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch) -> int:
    """Kernels on a GPU. On the CPU, operators that no other operator called."""
    with torch.profiler.profile() as profile:
        step(model, optimizer, batch)
    if batch[0].is_cuda:
        return sum(event.device_type.name == "CUDA" for event in profile.events())
    return sum(event.cpu_parent is None for event in profile.events())


def measure(name: str, arguments: argparse.Namespace) -> dict[str, float]:
    """Prints the network's table, and returns the time of each contender's measured steps."""
    model, draw = workload(name, arguments)
    models = contenders(model.to(arguments.device))
    optimizers = {key: torch.optim.SGD(m.parameters(), 1e-3, 0.9) for key, m in models.items()}
    # The measured steps hold exactly one refit.
    first, refit, end = (3, 4, 6) if arguments.tiny else (17, 32, 49)
    seconds: dict[str, list[float]] = {key: [] for key in models}
    for _ in range(end):
        inputs, labels = (tensor.to(arguments.device) for tensor in draw())
        for key, each in models.items():
            seconds[key].append(step(each, optimizers[key], (inputs, labels)))
    totals, rows = {key: sum(times[first:]) for key, times in seconds.items()}, []
    for key, times in seconds.items():
        usual = sorted(times[first:])[(end - first) // 2]
        extra = f"{(times[refit] - usual) / usual:.2f}" if key.startswith("W4A4") else ""
        count = launches(models[key], optimizers[key], (inputs, labels))
        rows.append([key, f"{totals[key] / totals['float32']:.2f}", extra, count])
    header = [f"A step of {name}", "Time / float32's", "A refit, in steps", "Launches"]
    timing.print_table(header, rows)
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = ["resnet18", "resnet50", "llama"]
    parser.add_argument("--networks", nargs="+", choices=choices, default=choices[:1])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--batch", type=int, help="the number of images")
    parser.add_argument("--size", type=int, help="the images' height and width")
    parser.add_argument("--tiny", action="store_true", help="only to see that it runs")
    arguments = parser.parse_args()
    timing.set_up(arguments.device)
    warnings.simplefilter("ignore")
    totals = {name: measure(name, arguments) for name in arguments.networks}
    if times := totals.get("resnet50"):
        target = "A W4A4 step of ResNet-50, times faster than torch's int8 QAT"
        binding = arguments.device == "cuda" and not arguments.tiny
        timing.report_targets({target: (times[PEER] / times["W4A4"], 1.0)}, binding)


if __name__ == "__main__":
    main()

"""All-integer networks on Fashion-MNIST: their accuracy beside Brevitas, and their exactness."""

import argparse
import copy
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import fashion
import networks
import timing
import torch
from brevitas import nn as qnn
from brevitas import quant
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from torch import Tensor, nn
from torch.ao.quantization import QConfigMapping

import nuq_observers as nuq

NETWORKS = {"residual": networks.small_resnet, "depthwise": networks.small_mobilenet}
ENDS = "conv1", "fc"  # Their weights get 8 bits, as in APoT's paper.
WIDTHS = 4, 2
SLOW_SAMPLES = 1000


def ours(observer: type, model: nn.Module, bits: int, images: Tensor) -> nn.Module:
    make = partial(nuq.FakeQuantize.with_args, observer=observer, bits=bits, learn_scale=True)
    mapping = QConfigMapping().set_global(nuq.qconfig(make(axis=0), make()))
    wide = nuq.FixedLevelsObserver.with_args(levels=torch.arange(-127, 128), axis=0)
    for name in ENDS:
        mapping.set_module_name(name, nuq.qconfig(wide))
    return nuq.integer.prepare_qat(model, mapping, images)


class BrevitasBlock(nn.Module):
    """`networks.Block`, with its tensors rounded where ours are."""

    def __init__(self, block: nn.Module, relu: Callable[..., nn.Module], bits: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            block.conv1, block.bn1, relu(bit_width=bits), block.conv2, block.bn2
        )
        self.body.append(qnn.QuantIdentity(collect_stats_steps=30))
        self.shortcut = block.downsample.append(qnn.QuantIdentity(collect_stats_steps=30))
        self.relu = relu(bit_width=8)

    def forward(self, x: Tensor) -> Tensor:
        return self.relu(self.body(x) + self.shortcut(x))


def brevitas(model: nn.Module, bits: int, images: Tensor, learn: bool) -> nn.Module:
    """With `learn`, all 2^bits levels serve, and a weight's scales start at the least error.

    BatchNorm and biases stay float, which is to its advantage.
    """
    weights = {"weight_quant": quant.Int8WeightPerChannelFloat}
    if learn:
        weights = {
            "weight_quant": quant.Int8WeightPerChannelFloatMSE,
            "weight_scaling_impl_type": "parameter_from_stats",
            "weight_narrow_range": False,
        }
    relu, model = partial(qnn.QuantReLU, collect_stats_steps=30), copy.deepcopy(model)
    for name, old in reversed(list(model.named_modules())):
        own = {"weight_quant": quant.Int8WeightPerChannelFloat}
        own = own if name in ENDS else {**weights, "weight_bit_width": bits}
        if isinstance(old, nn.Conv2d):
            sizes = old.in_channels, old.out_channels, old.kernel_size, old.stride, old.padding
            new = qnn.QuantConv2d(*sizes, groups=old.groups, bias=False, **own)
        elif isinstance(old, nn.Linear):
            new = qnn.QuantLinear(old.in_features, old.out_features, bias=True, **own)
        elif isinstance(old, networks.Block):
            new = BrevitasBlock(old, relu, bits)
        elif isinstance(old, nn.ReLU | nn.ReLU6):
            new = relu(bit_width=8 if name == "last_relu" else bits)
        else:
            continue
        for key, parameter in old.named_parameters(recurse=False):
            getattr(new, key).data.copy_(parameter.data)
        model.set_submodule(name, new)
    return model


METHODS = {
    "APoT": partial(ours, nuq.APoTObserver),
    "Fitted levels": partial(ours, nuq.OptimalObserver),
    "Brevitas": partial(brevitas, learn=False),
    "Brevitas, learned scales": partial(brevitas, learn=True),
}


@torch.no_grad()
def differences(prepared: nn.Module, images: Tensor) -> Iterator[list[object]]:
    """How many of the prepared model's codes each other form gets wrong."""
    chip = nuq.integer.convert(prepared)
    expected, codes = torch.cat([prepared.codes(x) for x in images.split(250)]), chip.encode(images)

    def row(name: str, actual: Tensor) -> list[object]:
        actual = actual.view(-1, *chip.output_shape)
        return [name, len(actual), int((actual != expected[: len(actual)]).sum())]

    yield row("`IntegerModel`", chip.run(codes))
    with tempfile.TemporaryDirectory() as folder:
        sources, program = [Path(folder, f"model{s}.c") for s in ("", "_test")], Path(folder, "run")
        for name, shifts, compiler, emulator, count in (
            ("C, multiplying", False, "gcc", [], len(codes)),
            ("C, by shifts and adds", True, "gcc", [], len(codes)),
            ("The same on AArch64", True, "aarch64-linux-gnu-gcc", ["qemu-aarch64"], SLOW_SAMPLES),
        ):
            chip.export_c(folder, shifts=shifts)
            subprocess.run([compiler, "-O2", "-static", *sources, "-o", program], check=True)
            given = codes[:count].numpy().tobytes()
            out = subprocess.run(
                [*emulator, program, "-"], input=given, capture_output=True, check=True
            )
            yield row(name, torch.tensor(list(out.stdout)))
        chip.export_qonnx(path := Path(folder, "model.onnx"), batch_size=250)
        graph = ModelWrapper(str(path))
        parts = (execute_onnx(graph, {"input": x.float().numpy()}) for x in codes.split(250))
        yield row("QONNX", torch.cat([torch.from_numpy(part["output"]) for part in parts]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=fashion.FOLDER)
    parser.add_argument("--network", choices=NETWORKS, default="residual")
    parser.add_argument("--seeds", type=int, nargs="+", default=(0, 1, 2))
    parser.add_argument(
        "--steps", type=int, nargs=2, default=(940, 300), help="in float, and of fine-tuning"
    )
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--exactness", action="store_true", help="of APoT at 4 bits, on one seed")
    arguments = parser.parse_args()
    timing.set_up(threads=1)  # The order of sums, and so the float network, depends on it.
    (training, test), results = fashion.load(arguments.data), defaultdict(list)

    def trained(model: nn.Module, rate: float, steps: int, seed: int) -> nn.Module:
        fashion.train(model, training, torch.optim.Adam(model.parameters(), rate), steps, seed)
        return model.eval()

    for seed in arguments.seeds:
        torch.manual_seed(seed)
        model = trained(NETWORKS[arguments.network](), 5e-3, arguments.steps[0], seed)
        fine_tuned = partial(trained, rate=2e-3, steps=arguments.steps[1], seed=seed + 100)
        if arguments.exactness:
            prepared = fine_tuned(METHODS["APoT"](model, 4, training[0][:1]))
            return timing.print_table(
                ["", "Images", "Codes that differ"], differences(prepared, test[0])
            )
        plain = fashion.accuracy(fine_tuned(copy.deepcopy(model)), test)  # It trains just as long.
        for bits in WIDTHS:
            results["float32", bits].append(plain)
            for name in arguments.methods:
                # In eval(), ours gives the integer model's very codes.
                prepared = METHODS[name](model, bits, training[0][:1])
                result = fashion.accuracy(fine_tuned(prepared), test)
                results[name, bits].append(result)
                print(f"seed {seed}, {bits} bits, {name}: {result:.2f}", file=sys.stderr)
    rows = (
        [name, *(timing.spread(results[name, bits]) for bits in WIDTHS)]
        for name in ("float32", *arguments.methods)
    )
    return timing.print_table(["Test accuracy, %", *(f"W{n}A{n}" for n in WIDTHS)], rows)


if __name__ == "__main__":
    main()

"""The time of a whole ResNet-18 training step: float, torch's int8 QAT, and ours."""

import argparse
import copy
import time

import timing
import torch
import torch.ao.quantization as ao
from networks import resnet18
from torch import nn

import nuq_observers as nuq

WARM_UP, STEPS = 17, 32  # The measured steps hold exactly one refit.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--size", type=int, default=128, help="the images' height and width")
    arguments = parser.parse_args()
    timing.set_up()
    observer = nuq.OptimalObserver.with_args(bits=4)
    qconfigs = {
        "torch's default int8 QAT": ao.get_default_qat_qconfig(),
        "`OptimalObserver`, W4A4": nuq.qconfig(
            observer.with_args(axis=0), observer.with_args(momentum=0.05), qat=True
        ),
    }
    models = {"float32": resnet18()}
    for name, qconfig in qconfigs.items():  # The same flow, so both quantize the same tensors.
        model = copy.deepcopy(models["float32"])
        model.qconfig = qconfig
        models[name] = ao.prepare_qat(model)
    optimizers = {name: torch.optim.SGD(m.parameters(), 1e-3, 0.9) for name, m in models.items()}

    seconds = dict.fromkeys(models, 0.0)
    for step in range(WARM_UP + STEPS):
        images = torch.randn(arguments.batch, 3, arguments.size, arguments.size)
        labels = torch.randint(1000, (arguments.batch,))
        for name, model in models.items():
            start = time.perf_counter()
            optimizers[name].zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizers[name].step()
            seconds[name] += (time.perf_counter() - start) * (step >= WARM_UP)
    rows = ([name, f"{total / seconds['float32']:.2f}"] for name, total in seconds.items())
    timing.print_table(["ResNet-18 step", "Time / float32's"], rows)


if __name__ == "__main__":
    main()

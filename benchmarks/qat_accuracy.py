"""Quantization-aware training of a small residual net on Fashion-MNIST, beside torch.ao's."""

import argparse
import copy
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import fashion
import timing
import torch
import torch.ao.quantization as ao
from networks import small_resnet
from torch import Tensor, nn
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize
from torch.nn.utils import parametrize

import nuq_observers as nuq

FLOAT_LAYERS = ["conv1", "fc"]
Prepare = Callable[[nn.Module, int, Tensor], nn.Module]


def ours(
    observer: type, model: nn.Module, bits: int, images: Tensor, learn: bool = False
) -> nn.Module:
    make = partial(
        nuq.FakeQuantize.with_args,
        observer=observer,
        bits=bits,
        learn_scale=learn,
        learn_levels=learn,
    )
    qconfig = nuq.qconfig(make(axis=0), make())
    return nuq.prepare_qat(model, qconfig, skip=FLOAT_LAYERS)


def torchs(model: nn.Module, bits: int, images: Tensor, learn: bool = False) -> nn.Module:
    """torch.ao's modules, on the same tensors as ours."""
    model, half, quantizers = copy.deepcopy(model), 2 ** (bits - 1), []
    make = partial(_LearnableFakeQuantize, use_grad_scaling=True) if learn else ao.FakeQuantize
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Conv2d) and name not in FLOAT_LAYERS:
            options = {"dtype": torch.qint8, "qscheme": torch.per_channel_symmetric}
            options |= {"channel_len": layer.out_channels} if learn else {}
            weight = make(ao.MovingAveragePerChannelMinMaxObserver, -half, half - 1, **options)
            # A learned scale starts best from the least-squares clip.
            observer = ao.HistogramObserver if learn else ao.MovingAverageMinMaxObserver
            layer.input_quantizer = make(observer, 0, 2 * half - 1)
            layer.register_forward_pre_hook(lambda own, args: own.input_quantizer(*args))
            parametrize.register_parametrization(layer, "weight", weight)
            quantizers += [weight, layer.input_quantizer]
    if learn:
        with torch.no_grad():
            model.eval()(images)
        for quantizer in quantizers:
            quantizer.enable_param_learning()
    return model


METHODS: dict[str, Prepare] = {
    "torch.ao's QAT": torchs,
    "torch.ao's learnable scale": partial(torchs, learn=True),
    "APoT": partial(ours, nuq.APoTObserver),
    "Exponential": partial(ours, nuq.ExponentialObserver),
    "Quantile": partial(ours, nuq.QuantileObserver),
    "ALQ": partial(ours, nuq.ALQObserver),
    "Learned scale and levels": partial(ours, nuq.OptimalObserver, learn=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=fashion.FOLDER)
    parser.add_argument("--seeds", type=int, nargs="+", default=(0, 1, 2))
    parser.add_argument(
        "--steps", type=int, nargs=2, default=(940, 300), help="in float, and of fine-tuning"
    )
    arguments = parser.parse_args()
    timing.set_up(threads=1)  # The order of sums, and so the float network, depends on it.
    (training, test), results = fashion.load(arguments.data), defaultdict(list)

    def fine_tuned(model: nn.Module, seed: int) -> float:
        optimizer = torch.optim.Adam(model.parameters(), 2e-3)
        fashion.train(model, training, optimizer, arguments.steps[1], seed + 100)
        model.apply(ao.disable_observer)  # torch.ao's would go on to observe the test set.
        packs = any(isinstance(module, nuq.FakeQuantize) for module in model.modules())
        return fashion.accuracy(nuq.convert(model) if packs else model, test)

    for seed in arguments.seeds:
        torch.manual_seed(seed)
        model = small_resnet()
        fashion.train(
            model, training, torch.optim.Adam(model.parameters(), 5e-3), arguments.steps[0], seed
        )
        plain = fine_tuned(copy.deepcopy(model), seed)  # Float trains for just as long.
        for bits in (4, 2):
            results["float32", bits].append(plain)
            for name, prepare in METHODS.items():
                results[name, bits].append(
                    fine_tuned(prepare(model, bits, training[0][:256]), seed)
                )
                print(
                    f"seed {seed}, {bits} bits, {name}: {results[name, bits][-1]:.2f}",
                    file=sys.stderr,
                )

    rows = (
        [name, *(timing.spread(results[name, bits]) for bits in (4, 2))]
        for name in ("float32", *METHODS)
    )
    timing.print_table(["Test accuracy, %", "W4A4", "W2A2"], rows)


if __name__ == "__main__":
    main()

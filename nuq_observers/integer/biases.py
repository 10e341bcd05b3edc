"""Moves each layer's bias so that its mean output is the float model's.

Rounding errs the same way wherever a channel rests at one value, as in the flat parts of a picture.
Such an error does not average out in later layers.
"""

import collections
import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nuq_observers._support import ranks
from nuq_observers.integer.stages import Product

# The samples that count run as one batch. These bound its inputs, and each tensor within.
_VALUES, _INNER_VALUES = 2**23, 2**26


def sample(model: Any, batches: Sequence[Any]) -> list[Tensor]:
    """Samples from all over the calibration, as one batch for each input."""
    inputs = list(zip(*([b] if isinstance(b, Tensor) else b for b in batches), strict=True))
    count, device = sum(map(len, inputs[0])), next(model.parameters()).device
    given = sum(x.numel() for own in inputs for x in own)
    largest = count * max(math.prod(stage.shape) for stage in model.stages)
    every = 1 + max(given // _VALUES, largest // _INNER_VALUES)
    chosen = (torch.arange(count, device="cpu") % every == 0).split([len(x) for x in inputs[0]])
    return [torch.cat(list(map(Tensor.__getitem__, own, chosen))).to(device) for own in inputs]


def means(model: Any, inputs: list[Tensor]) -> list[Tensor]:
    """Those of each layer's channels, in the order of the layers."""
    found: list[Tensor] = []
    _run(model, inputs, lambda stage, mean: found.append(mean))
    return found


def correct(model: Any, inputs: list[Tensor], wanted: list[Tensor]) -> None:
    """Each layer sees the corrections before it. One without a bias of its own stays as it is."""
    targets = iter(wanted)
    uses = collections.Counter(id(_offset(stage)[0]) for stage in _layers(model))

    def move(stage: Product, mean: Tensor) -> None:
        (offset, sign), error = _offset(stage), next(targets) - mean
        if offset is not None and uses[id(offset)] == 1:
            offset += sign * error.nan_to_num(0, 0, 0).to(offset)

    _run(model, inputs, move)


def _offset(stage: Product) -> tuple[Tensor | None, int]:
    return (stage.layer.bias, 1) if stage.norm is None else (stage.norm.running_mean, -1)


def _layers(model: Any) -> list[Product]:
    return [stage for stage in model.stages if isinstance(stage, Product)]


@torch.no_grad()
def _run(model: Any, inputs: list[Tensor], visit: Callable[[Product, Tensor], None]) -> None:
    def hook(stage: Product, args: Any) -> None:
        own = len(inputs[0]), stage.mean_sums(args[0]).cpu()
        parts = ranks.gather(f"the bias of {stage.name!r}", own)
        total = torch.stack([count * mean for count, mean in parts]).sum(0)
        visit(stage, total / sum(count for count, _ in parts))

    with contextlib.ExitStack() as stack:
        stack.callback(model.train, model.training)
        for stage in _layers(model.eval()):
            stack.enter_context(stage.register_forward_pre_hook(hook))
        model.training = True  # Its float form, with every module at rest.
        model(*inputs)

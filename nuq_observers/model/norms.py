"""What a BatchNorm does to the output of the layer before it."""

import collections
import itertools
from typing import Any

from torch import Tensor, nn

from nuq_observers._support.devices import in_float64
from nuq_observers.nn.kinds import kind_of

NORM = nn.modules.batchnorm._BatchNorm


def gain_and_shift(norm: Any, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """In float64: in `eval()`, ``norm(y + bias)`` is ``gain * y + shift``."""
    gain, mean = 1 / (in_float64(norm.running_var) + norm.eps).sqrt(), in_float64(norm.running_mean)
    gain = gain if norm.weight is None else gain * in_float64(norm.weight.detach())
    shift = gain * (-mean if bias is None else in_float64(bias.detach()).to(mean) - mean)
    return gain, shift if norm.bias is None else shift + in_float64(norm.bias.detach())


def without_norm(norm: nn.Module) -> nn.Module:
    """What takes the place of a BatchNorm that has been folded."""
    children = collections.OrderedDict(norm.named_children())
    return (nn.Sequential(children) if children else nn.Identity()).train(norm.training)


def gains(model: nn.Module) -> dict[str, Tensor]:
    """By how much the errors in each row of a layer are enlarged.

    They only weight a fit, and no batch may be at hand. So the order of the modules has to tell:
    a BatchNorm belongs to the layer just before it, unless another layer stands before that one.
    """
    names, found = {module: name for name, module in model.named_modules()}, {}
    for parent in names:
        children: list[Any] = [None, *parent.children()]
        for (before, _), (layer, norm) in itertools.pairwise(itertools.pairwise(children)):
            if not isinstance(norm, NORM) or _outputs(before) == norm.num_features:
                continue
            known = (norm.running_var, *norm.parameters(recurse=False))
            has_values = not any(tensor is None or tensor.is_meta for tensor in known)
            if has_values and _outputs(layer) == norm.num_features:
                found[names[layer]] = gain_and_shift(norm, None)[0]
    return {name: gain for name, gain in found.items() if gain.isfinite().all() and gain.any()}


def _outputs(layer: Any) -> int | None:
    axis = kind_of(layer).channel_axis(layer)
    return None if axis is None else kind_of(layer).output_channels(layer, axis)

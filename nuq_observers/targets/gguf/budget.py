"""Chooses each tensor's type, so that a file of a given size predicts best.

The model is rounded once, and the harm that each layer does is measured. That is scaled by how much
of it GPTQ will undo, and by the error of each type.
"""

import collections
import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nuq_observers._support.tracing import statistics_mode
from nuq_observers.calibrate import allocation, sensitivity
from nuq_observers.calibrate.outputs import NoGradientError
from nuq_observers.calibrate.pipeline import quantize_model
from nuq_observers.fit.feedback import Hessian
from nuq_observers.model import config
from nuq_observers.model.rules import Rules
from nuq_observers.model.workspace import Workspace
from nuq_observers.nn import inputs
from nuq_observers.nn.kinds import kind_of
from nuq_observers.targets.gguf import mixes
from nuq_observers.targets.gguf.blocks import TYPES, preset

CHOICES = "q2_k", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k", "q8_0"
_TRIED = "q4_0"
TOKENS = 4096  # They are enough to rank the layers.
_BAND = 1024  # Only inputs within a run of this many count as related, which bounds the memory.
_UNDONE_IN_EXPERTS = 0.5


def size_of(model: nn.Module, types: Mapping[str, str]) -> int:
    """The bytes of these weights. Tied ones count once."""
    bits = {model.get_parameter(name): TYPES[t].format.bits_per_weight for name, t in types.items()}
    return math.ceil(sum(weight.numel() * each for weight, each in bits.items()) / 8)


def uniform(model: nn.Module, layers: Sequence[str], name: str) -> dict[str, str]:
    """One type for all weights of these layers, as far as their rows allow."""
    return {key: mixes.fitting(name, n) for key, n in mixes.columns_of(model, layers).items()}


def choose(
    model: nn.Module, units: Sequence[Sequence[str]], batches: Sequence[Any], size: int
) -> dict[str, str]:
    """The type of each weight. The layers of a unit get the same, and all take `size` bytes."""
    harm = _harm(model, [layer for unit in units for layer in unit], batches)
    choices = {tuple(unit): [uniform(model, unit, name) for name in CHOICES] for unit in units}

    def cost(types: dict[str, str]) -> tuple[int, float]:
        each = collections.defaultdict(list)
        for name, own in types.items():
            each[name.rpartition(".")[0]].append(_error_of(own))
        return size_of(model, types), sum(harm[k] * sum(own) / len(own) for k, own in each.items())

    options = {unit: list(map(cost, own)) for unit, own in choices.items()}
    chosen = allocation.spend(options, "the size", size, 1)
    return {name: own for unit, best in chosen for name, own in choices[unit][best].items()}


def _harm(model: nn.Module, layers: Sequence[str], batches: Sequence[Any]) -> dict[str, float]:
    """The KL divergence that each layer would cause after GPTQ, in proportion to the others'."""
    rules = Rules(paths=mixes.qconfigs(uniform(model, layers, _TRIED)))
    rounded = quantize_model(model, rules, progress=False)
    tokens = sum(batch["input_ids"].numel() for batch in batches)
    with statistics_mode():
        space = Workspace(model)
        numbered = list(space.batches(batches[:: max(tokens // TOKENS, 1)]))
        found = sensitivity.measure(model, rounded, numbered, "kl")
        if found.obstacle:
            raise NoGradientError(f"a size needs gradients, and {found.obstacle}")
        left = _left_by_gptq(space, layers, numbered)
    own = {name: found.layers[name].sensitivities() for name in layers}
    return {name: own[name].get("weight_sensitivity", 0.0) * left[name] for name in layers}


def _left_by_gptq(space: Workspace, layers: Sequence[str], batches: Any) -> dict[str, float]:
    """The share of the error of nearest rounding."""
    modules = {name: space.model.get_submodule(name) for name in layers}
    moments = collections.defaultdict[str, Any](lambda: collections.defaultdict(int))
    samples = collections.Counter[str]()

    def add(name: str, layer: nn.Module, args: Any) -> None:
        x = inputs.ordinary_part(args[0]).flatten(0, -2).float()
        samples[name] += len(x)
        for number, band in enumerate(x.tensor_split(math.ceil(x.shape[1] / _BAND), 1)):
            moments[name][number] += band.T @ band

    with contextlib.ExitStack() as exits:
        for name, layer in modules.items():
            if kind_of(layer).is_dense:
                exits.enter_context(layer.register_forward_pre_hook(functools.partial(add, name)))
        for batch in batches:
            space.run(space.model, batch)
    left = {name: 1 - _UNDONE_IN_EXPERTS * kind_of(m).is_stack for name, m in modules.items()}
    for name, bands in moments.items():
        is_text = name not in mixes.ends_of(space.model)  # As `ends` has it.
        hessians = [Hessian(b[None], None, samples[name], is_text=is_text) for b in bands.values()]
        after = sum(float(own.residual_importance().sum()) for own in hessians)
        left[name] = after / sum(float(own.in_given_order[0].trace()) for own in hessians)
    return left


@functools.cache
def _error_of(name: str) -> float:
    """On normal weights, with inputs that are unrelated."""
    layer = nn.Linear(256, 32, bias=False, device="cpu", dtype=torch.float32)
    weight: Tensor = layer.weight.data.normal_(generator=torch.Generator().manual_seed(0))
    x = torch.eye(256, device="cpu", dtype=torch.float32)
    rounded = quantize_model(layer, config.qconfig(preset(name)), [x], progress=False)
    return float((rounded.weight - weight).square().mean())

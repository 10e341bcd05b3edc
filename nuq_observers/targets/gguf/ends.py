"""Packs the embedding and the head, once the layer blocks between them are done.

They are the largest matrices and are often tied, so they go by themselves, some rows at a time.
"""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nuq_observers.adapters.hf import sources
from nuq_observers.calibrate import outputs
from nuq_observers.calibrate.rounding import pack_weight
from nuq_observers.fit import narrow
from nuq_observers.fit.feedback import Hessian
from nuq_observers.fit.precision import full_float32
from nuq_observers.model.plan import LayerPlan, Plan, naming
from nuq_observers.nn import history, inputs
from nuq_observers.nn.basis import Basis
from nuq_observers.nn.history import History
from nuq_observers.nn.kinds import weight_view
from nuq_observers.nn.names import join
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.packed import from_parts, parts_of
from nuq_observers.targets.gguf import mixes
from nuq_observers.targets.gguf.blocks import TYPES, preset

_AT_ONCE = 2**23  # Weights. Runs of eight rows fill whole bytes.
# An embedding cares for all its columns alike. In a tied head, that counts as much as this share of
# a typical input's energy.
_TIED_SHARE = 0.5
_PROBE_TOKENS, _NOTABLE_KL = 64, 0.02


@torch.no_grad()
def pack(model: Any, types: Mapping[str, str], batches: Sequence[Any], device: Any) -> None:
    """In place. The head gets GPTQ on `batches`, and so does an embedding that is tied to it."""
    (embedding, head), plan = mixes.ends_of(model), Plan()
    _warn_if_input_suffers(model, head, TYPES[types[join(head, "weight")]].width, batches, device)
    moments, samples = _inputs_of(model, head, batches, device)
    if is_tied := mixes.is_tied(model):
        moments.diagonal().add_(_TIED_SHARE * moments.diagonal().median())
    # The damping of other Hessians of text would keep it from cancelling a few huge, steady inputs.
    weight = _solved(model, head, types, Hessian(moments[None], None, samples))
    reasons = dict.fromkeys(history.STEPS, "it does not cover the embedding and the head")
    weight.history = weight.history.explained(reasons)
    plan.layers[head] = LayerPlan({"weight": weight})
    if not is_tied:
        alike = torch.eye(model.get_input_embeddings().weight.shape[1], device=device)
        weight = _solved(model, embedding, types, Hessian(alike[None], None, samples))
        reasons = dict.fromkeys(history.STEPS, "an embedding has no inputs to measure")
        weight.history = History.of("FixedLevels").explained(reasons)
    plan.layers[embedding] = LayerPlan({"weight": weight})
    plan.apply(model)


def _warn_if_input_suffers(
    model: Any, head: str, width: int, batches: Sequence[Any], device: Any
) -> None:
    """On a CPU, llama.cpp rounds a packed layer's input to int8, with a scale for each block."""

    def add_rounded(layer: nn.Module, args: Any) -> Tensor:
        blocks = args[0].unflatten(-1, (-1, width))
        step = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
        return torch.cat([args[0], ((blocks / step).round() * step).flatten(-2)], -2)

    with (
        sources.running(model, device) as (running, place),
        running.get_submodule(head).register_forward_pre_hook(add_rounded),
    ):
        ids = batches[0]["input_ids"][:1, :_PROBE_TOKENS].to(place)
        exact, rounded = running(input_ids=ids, use_cache=False).logits[0].chunk(2)
    if (kl := outputs.distance(rounded, exact, "kl")) > _NOTABLE_KL:
        warnings.warn(
            "llama.cpp rounds the input of a quantized head to 8 bits. For this model, that adds "
            f"about {kl:.2f} to the KL, with a file from any tool. --embedding float avoids it.",
            stacklevel=1,
        )


def _inputs_of(model: Any, head: str, batches: Sequence[Any], device: Any) -> tuple[Tensor, int]:
    """The sum of ``x^T x``, and the number of x."""
    columns, counts = model.get_submodule(head).weight.shape[1], []
    moments = torch.zeros(columns, columns, dtype=torch.float32, device=device)

    @full_float32()
    def add(layer: nn.Module, args: Any) -> Tensor:
        x = inputs.ordinary_part(args[0]).flatten(0, -2).to(moments)
        moments.addmm_(x.T, x)
        counts.append(len(x))
        return args[0][..., :1, :]  # Nobody reads the logits.

    with (
        sources.running(model, device) as (running, place),
        running.get_submodule(head).register_forward_pre_hook(add),
        # These are only samples, and their sums stay float32.
        torch.autocast(place.type, narrow.NARROW)
        if narrow.is_native(narrow.NARROW, place)
        else contextlib.nullcontext(),
    ):
        for batch in batches:
            running(input_ids=batch["input_ids"].to(place), use_cache=False)
    return moments, sum(counts)


@full_float32()
def _solved(model: Any, name: str, types: Mapping[str, str], hessian: Hessian) -> PackedWeight:
    layer, observer = model.get_submodule(name), preset(types[join(name, "weight")])
    whole, device = layer.weight, hessian.in_given_order.device
    with naming(name):
        runs = [
            pack_weight(layer, rows.to(device), observer, hessian, Basis(), None, None).to(
                whole.device
            )
            for rows in whole.split(8 * max(_AT_ONCE // 8 // whole.shape[1], 1))
        ]
    each = [parts_of(run.matrix) for run in runs]
    parts = {key: torch.cat([own[key] for own in each]) for key in each[0] if key != "levels"}
    matrix = from_parts(each[0] | parts, runs[0].format, whole.shape, whole.dtype)
    return PackedWeight(matrix, weight_view(layer, whole), runs[0].history)

"""Trains each layer block of a converted model to give the float block's output.

A block gets what the converted blocks before it give. Each of its outputs counts by how much the
model's output cares for its place and its channel (BRECQ: Li et al., arXiv 2102.05426).
"""

import collections
import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from tqdm import tqdm

from nuq_observers._support import ranks
from nuq_observers._support.devices import seeded
from nuq_observers.calibrate import outputs, training
from nuq_observers.model.batches import Numbered
from nuq_observers.model.pairs import floats_in
from nuq_observers.model.workspace import Workspace, blocks
from nuq_observers.nn import ActivationQuantizer, PackedLayer
from nuq_observers.nn.history import RECONSTRUCTION
from nuq_observers.nn.names import lineage
from nuq_observers.nn.packed import all_packed_weights

_PASSES, _LEAST_STEPS, _MOST_STEPS = 8, 128, 512
_PROBES = 3
# How much each place and each channel of an output counts. They broadcast to its shape.
Shares = tuple[Tensor, Tensor]


def reconstruct(model: nn.Module, teacher: Workspace, batches: list[Numbered], bar: bool) -> None:
    """In place. Each weight's history tells whether it was trained, or why not."""
    parts, done = _parts(model), set()
    reasons = dict.fromkeys(parts, "its block does not run once in each pass, on its own weights")
    try:
        shares = _shares(teacher, [name for name in parts if parts[name]], batches)
    except outputs.NoGradientError as error:
        shares, reasons = {}, dict.fromkeys(parts, str(error))
    every = ranks.gather("the blocks", list(shares))
    names = [name for name in every[0] if all(name in own for own in every)]
    whole = training.Lessons(teacher, batches, functools.partial(outputs.distance, metric=None))
    start = (whole.held_out_loss(model), training.snapshot(model)) if names else None
    for name in tqdm(names, "Reconstructing", unit="block", disable=not bar):
        lessons = _BlockLessons(name, model, teacher, batches, shares.pop(name))
        steps = min(max(_PASSES * len(lessons.training), _LEAST_STEPS), _MOST_STEPS)
        reasons[name] = "it did not help on the held-out batches"
        if training.train(_Called(model.get_submodule(name)), lessons, steps, False, True):
            done.add(name)
    # GPTQ has fitted later layers to the errors of earlier ones, so better blocks can do worse.
    if start is not None and whole.held_out_loss(model) >= start[0]:
        training.restore(model, start[1])
        done.clear()
    for name in parts:
        for weight in all_packed_weights(model.get_submodule(name)):
            if name in done:
                weight.history = weight.history.then(RECONSTRUCTION)
            else:
                weight.history = weight.history.without(RECONSTRUCTION, reasons[name])


def for_gptq(batches: list[Numbered]) -> list[Numbered]:
    """On batches that GPTQ has seen, any change would look like a loss. Few cannot be spared."""
    has_enough = len({number for number, _ in batches}) >= training.HELD_OUT_EVERY
    return training.split(batches)[0] if has_enough else batches


def copy_results(source: nn.Module, twin: nn.Module) -> None:
    """`twin` is what `source` was before its reconstruction."""
    training.restore(twin, training.tensors(source))
    for own, other in zip(all_packed_weights(twin), all_packed_weights(source), strict=True):
        own.history = other.history


def _parts(model: nn.Module) -> dict[str, bool]:
    """The layer blocks and the layers outside them, and whether each owns its weights."""
    stack, names = blocks(model), dict[str, None]()
    for name, module in model.named_modules():
        if isinstance(module, PackedLayer):
            names[next((n for n in lineage(name) if n in stack or n in names), name)] = None
    names |= {n: None for n, block in stack.items() if _rounds_activations(block)}
    users = collections.Counter(
        weight for name in names for weight in all_packed_weights(model.get_submodule(name))
    )
    return {
        name: all(users[weight] == 1 for weight in all_packed_weights(model.get_submodule(name)))
        for name in names
    }


def _rounds_activations(block: nn.Module) -> bool:
    return any(isinstance(m, ActivationQuantizer) and m.scale is not None for m in block.modules())


def _shares(
    teacher: Workspace, names: list[str], batches: list[Numbered]
) -> dict[str, list[Shares]]:
    """For each block that every batch calls once, in their order. Its first output counts."""
    if teacher.streams or not batches:
        need = "the whole model in memory" if teacher.streams else "GPTQ"
        raise outputs.NoGradientError(f"it needs {need}")
    found, taps = collections.defaultdict(list), collections.defaultdict(list)
    generator = seeded(teacher.device, ranks.place()[0])

    def tap(name: str, block: nn.Module, args: Any, output: Any) -> Any:
        first = next(iter(floats_in(output)), None)
        if first is None or not torch.is_grad_enabled():
            return output
        taps[name].append(zeros := first.new_zeros(()).expand_as(first).requires_grad_())
        return pytree.tree_map_only(Tensor, lambda y: y + zeros if y is first else y, output)

    with contextlib.ExitStack() as exits, teacher.differentiating():
        for name in names:
            block = teacher.model.get_submodule(name)
            exits.enter_context(block.register_forward_hook(functools.partial(tap, name)))
        for batch in batches if names else ():
            taps.clear()
            leaves, as_logits = outputs.differentiable(teacher.run(teacher.model, batch), None)
            once = {name: own[0] for name, own in taps.items() if len(own) == 1}
            squares = dict.fromkeys(once, torch.zeros(()))
            for _ in range(_PROBES if once else 0):
                probes = [outputs.probe(leaf.detach(), as_logits, generator) for leaf in leaves]
                try:
                    gradients = torch.autograd.grad(
                        leaves, list(once.values()), probes, True, materialize_grads=True
                    )
                except RuntimeError as error:
                    raise outputs.failed_backward(error) from error
                squares = {
                    n: squares[n] + g.float().square() for n, g in zip(once, gradients, strict=True)
                }
            for name, square in squares.items():
                found[name].append(_by_place_and_channel(square))
    return {name: own for name, own in found.items() if len(own) == len(batches)}


def _by_place_and_channel(squares: Tensor) -> Shares:
    """Each sample counts alike, or a few would drown the rest."""
    squares = torch.atleast_2d(squares)
    axis, within = 1 if squares.dim() > 3 else squares.dim() - 1, list(range(1, squares.dim()))
    squares = (squares / squares.mean(within, keepdim=True)).nan_to_num(0, 0, 0)
    others = [dim for dim in range(squares.dim()) if dim != axis]
    return squares.mean(axis, keepdim=True), squares.mean(others, keepdim=True)


class _Called(nn.Module):
    """A block that takes its arguments and its keywords as one batch."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, args: Any, kwargs: Any) -> Any:
        return self.block(*args, **kwargs)


class _BlockLessons(training.Lessons):
    def __init__(
        self,
        name: str,
        model: nn.Module,
        teacher: Workspace,
        batches: list[Numbered],
        shares: list[Shares],
    ) -> None:
        space, calls, self.targets = Workspace(model), [], {}
        for batch, own in zip(batches, shares, strict=True):
            call, output = _call_of(space, name, batch)[0], _call_of(teacher, name, batch)[1]
            if call is not None:
                calls.append((batch[0], call))
                self.targets[id(call)] = floats_in(output)[0], *own
        block = Workspace(_Called(teacher.model.get_submodule(name)))
        super().__init__(block, calls, _weighted_error)

    def expected(self, batch: Numbered) -> Any:
        return self.targets[id(batch[1])]


def _weighted_error(output: Any, expected: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    target, places, channels = expected
    error = (floats_in(output)[0] - target).where(target.isfinite(), 0).float()
    return (error.square() * places * channels).mean()


class _Reached(BaseException):
    """Ends a pass, and no model's own handler catches it."""


def _call_of(space: Workspace, name: str, batch: Numbered) -> list[Any]:
    """A block's arguments and its output, or None for both."""
    found: list[Any] = [None, None]

    def before(block: nn.Module, args: Any, kwargs: Any) -> None:
        found[0] = pytree.tree_map_only(Tensor, Tensor.clone, (args, kwargs))

    def after(block: nn.Module, args: Any, output: Any) -> None:
        found[1] = output
        raise _Reached

    block = space.model.get_submodule(name)
    with (
        block.register_forward_pre_hook(before, with_kwargs=True, prepend=True),
        block.register_forward_hook(after),
        contextlib.suppress(_Reached),
    ):
        space.run(space.model, batch)
    return found

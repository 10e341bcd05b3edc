"""What a few forward passes show of a model: the order of its layers, and what memory they take."""

import collections
import contextlib
import functools
import itertools
import operator
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from nuq_observers._support import memory, ranks
from nuq_observers.calibrate import curvature, solver
from nuq_observers.model.batches import Numbered
from nuq_observers.model.config import observer_of
from nuq_observers.model.watchers import LiveBytes, unwatched
from nuq_observers.model.workspace import Workspace
from nuq_observers.nn import hooks, inputs, members
from nuq_observers.nn.kinds import experts, kind_of, weight_names
from nuq_observers.nn.names import list_names
from nuq_observers.nn.replicas import note_keepers

# A batch this much larger than any before it is measured. Other sizes are scaled from those.
_REMEASURED = 1.5
# A waiting runner's stacks, and its copy of a module.
_RUNNER_BYTES, _MODULE_BYTES = 48 << 10, 2 << 10
_FRAGMENTATION = 1.25  # What the allocator takes, for each byte of the waiting activations.


class _Footprint(NamedTuple):
    """The bytes of one batch: in both models while it waits, and in addition while it moves."""

    sizes: list[int]
    waiting: float
    moving: float


class Survey:
    """The first batch gives the order.

    Attributes:
        layers: by name, those of the prepared model that measure their inputs.
        reused: those whose weights are used more than once in a pass.
    """

    def __init__(self, space: Workspace, prepared: nn.Module, first: Numbered) -> None:
        self.space = space
        self.layers = {n: m for n, m in prepared.named_modules() if hasattr(m, hooks.INPUT_ENERGY)}
        calls, footprint = self._measure(first)
        self.footprints = [footprint]
        self._is_cut_short = False
        # Every rank must take the layers in one order.
        self.calls = functools.reduce(operator.or_, ranks.gather("the order of layers", calls))
        owners = members.parameter_owners(prepared)
        # Later calls of such a weight would need its result before all of its inputs were known.
        self.reused = [
            name
            for name, layer in self.layers.items()
            if self.calls[name] > 1
            or any(owners[id(getattr(layer, key))] > 1 for key in weight_names(layer))
        ]

    def order(self) -> list[str]:
        """The layers for GPTQ. Those that the first batch did not reach keep their places."""
        called = iter(self.calls)
        names = [next(called) if self.calls[name] else name for name in self.layers]
        return [name for name in names if name not in self.reused]

    def admit(
        self, batches: Iterator[Numbered], budget: int, with_curvature: bool = False
    ) -> tuple[list[Numbered], Iterator[Numbered]]:
        """The first batches that can wait at a layer beside its Hessian, and the others."""
        needs = {name: solver.bytes_for_weights(self.layers[name]) for name in self.order()}
        largest = max(needs, key=needs.__getitem__)
        # As the batches pass from one block to the next, both are loaded.
        held, moving = needs[largest] + 2.0 * self.space.block_bytes(), 0.0
        if with_curvature:
            held += sum(curvature.nbytes(self.layers[name]) for name in needs)
        runner = _RUNNER_BYTES + _MODULE_BYTES * len(note_keepers(self.space.model))
        kept: list[Numbered] = []
        for batch in batches:
            own = self._footprint(batch)
            held += _FRAGMENTATION * own.waiting + 2 * runner + sum(own.sizes)
            if held + (moving := max(moving, own.moving)) <= budget:
                kept.append(batch)
                continue
            if not kept:
                raise ValueError(
                    f"GPTQ needs {memory.gib(held + moving)} for layer {largest!r} and "
                    f"one batch, and memory_budget is {memory.gib(budget)}. Raise it, use smaller "
                    "batches, or pass error_feedback=False."
                )
            warnings.warn(
                f"GPTQ uses only the first {kept[-1][0]} batches, as no more fit in the "
                f"memory_budget of {memory.gib(budget)}.",
                stacklevel=2,
            )
            self._is_cut_short = True
            return kept, itertools.chain([batch], batches)
        return kept, iter(())

    def without_gptq(self, reached: set[str]) -> dict[str, str]:
        """The reason for each such layer. It also warns of them."""
        unreached = [name for name in self.order() if name not in reached]
        within = " within memory_budget" * self._is_cut_short
        reasons: dict[str, str] = {}
        for names, reason in (
            (self.reused, "their weights are used more than once in a pass"),
            (unreached, f"no batch{within} called them"),
        ):
            if names:
                warnings.warn(f"no GPTQ for {list_names(names)}, because {reason}.", stacklevel=2)
            reasons |= dict.fromkeys(names, reason)
        return reasons

    def _footprint(self, batch: Numbered) -> _Footprint:
        sizes = _sizes(batch)
        alike = [known for known in self.footprints if len(known.sizes) == len(sizes)]
        ratios = [
            max((new / max(old, 1) for new, old in zip(sizes, known.sizes, strict=True)), default=1)
            for known in alike
        ]
        # Some of the memory may not shrink with the batch, and some grows with its square.
        usable = [(r, known) for r, known in zip(ratios, alike, strict=True) if r <= _REMEASURED]
        if not usable or max(r for r, _ in usable) < 1 / _REMEASURED**4:
            self.footprints.append(self._measure(batch)[1])
            return self.footprints[-1]
        ratio, known = max(usable, key=operator.itemgetter(0))
        return _Footprint(sizes, known.waiting * ratio, known.moving * ratio)

    def _measure(self, batch: Numbered) -> tuple[collections.Counter[str], _Footprint]:
        calls: collections.Counter[str] = collections.Counter()
        live, model, waiting, moving = LiveBytes(), self.space.model, 0, 0

        def note(name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
            nonlocal waiting, moving
            calls[name] += 1
            if inputs.fits(layer, x := hooks.first_input(layer, args, kwargs)):
                quantizer = getattr(self.layers[name], hooks.ACTIVATION)
                rounded = x.nbytes * (observer_of(quantizer) is not None)
                waiting = max(waiting, 2 * (live.now + _expert_rows(layer, args, kwargs)) + rounded)
                moving = max(moving, live.peak, solver.bytes_for_rows(layer, x))

        with contextlib.ExitStack() as exits:
            for name in self.layers:
                layer, hook = model.get_submodule(name), functools.partial(note, name)
                exits.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            with live:
                self.space.run(model, batch)
        return calls, _Footprint(_sizes(batch), waiting, moving)


def _sizes(batch: Numbered) -> list[int]:
    return [leaf.nbytes for leaf in pytree.tree_leaves(batch[1]) if isinstance(leaf, Tensor)]


def _expert_rows(layer: nn.Module, args: Any, kwargs: Any) -> int:
    """The solver holds the inputs of all experts, for one of their weights at a time."""
    sizes: collections.Counter[str] = collections.Counter()
    if kind_of(layer).is_stack:
        with unwatched():
            experts.show_inputs(layer, args, kwargs, lambda k, _, x: sizes.update({k: x.nbytes}))
    return max(sizes.values(), default=0)

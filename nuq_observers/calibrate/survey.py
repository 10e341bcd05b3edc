"""What a few forward passes show of a model: the order of its layers, and what memory they take."""

import collections
import contextlib
import functools
import heapq
import operator
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from nuq_observers._support import memory, ranks
from nuq_observers.calibrate import outputs, solver
from nuq_observers.calibrate.recipe import can_be_calibrated
from nuq_observers.fit import narrow
from nuq_observers.model.batches import Numbered
from nuq_observers.model.config import observer_of
from nuq_observers.model.watchers import LiveBytes, unwatched
from nuq_observers.model.workspace import Workspace
from nuq_observers.nn import hooks, inputs
from nuq_observers.nn.kinds import experts, kind_of, weight_names
from nuq_observers.nn.names import list_names
from nuq_observers.nn.replicas import note_keepers

# A batch this much larger than any before it is measured. Other sizes are scaled from those.
_REMEASURED = 1.5
# A waiting runner's stacks, and its copy of a module.
_RUNNER_BYTES, _MODULE_BYTES = 48 << 10, 2 << 10
_FRAGMENTATION = 1.25  # What the allocator takes, for each byte of the waiting activations.
_WITH_NARROW_COPY, _OUTPUT_COPIES = 1.5, 4
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly, and fall in step with no pattern.
_NARROW_ERROR = 0.03  # The most that narrow products may change an output, relative to its spread.


class _Footprint(NamedTuple):
    """The bytes of one batch: in both models while it waits, and in addition while it moves."""

    sizes: list[int]
    waiting: float
    moving: float


class Survey:
    """The first batch gives the order.

    Attributes:
        layers: by name, those of the prepared model that measure their inputs.
        ahead: the layers at which batches cannot wait, so that they are solved first.
        left_out: why each of the remaining layers gets no GPTQ.
        held: the bytes that solving takes, with the batches that were admitted.
    """

    def __init__(
        self, space: Workspace, prepared: nn.Module, names: list[str], first: Numbered, budget: int
    ) -> None:
        """`names` are the layers whose weights have one of our observers."""
        self.space, self.budget, self.held, self._is_cut_short = space, budget, 0.0, False
        self.layers = {n: m for n, m in prepared.named_modules() if hasattr(m, hooks.INPUT_ENERGY)}
        self._output_bytes = 0
        calls, footprint = self._measure(first)
        self.footprints = [footprint]
        # Every rank must take the layers in one order.
        self.calls = functools.reduce(operator.or_, ranks.gather("the order of layers", calls))
        layers = {n: m for n in names if can_be_calibrated(m := prepared.get_submodule(n))}
        self._needs = {name: solver.bytes_for_weights(layer) for name, layer in layers.items()}
        users = collections.defaultdict(list)
        for name, layer in layers.items():
            for key in weight_names(layer):
                users[id(getattr(layer, key))].append(name)
        self.partners = {
            name: [other for key in weight_names(layer) for other in users[id(getattr(layer, key))]]
            for name, layer in layers.items()
        }
        own = budget - sum(self._cost(first)) - 2 * space.block_bytes()
        room = min(ranks.gather("the budget", own))
        self.ahead, self.left_out = list[str](), dict[str, str]()
        for name, partners in self.partners.items():
            if name in self.layers and self.calls[name] <= 1 and set(partners) == {name}:
                continue
            if kind_of(layers[name]).is_stack:
                self.left_out[name] = "their weights are used more than once in a pass"
            elif max(self._needs[other] for other in partners) > room:
                self.left_out[name] = "they need more than memory_budget"
            else:
                self.ahead.append(name)

    def order(self) -> list[str]:
        """Where batches wait. Layers that the first batch did not reach keep their places."""
        called, others = iter(self.calls), {*self.ahead, *self.left_out}
        names = [next(called) if self.calls[name] else name for name in self.layers]
        return [name for name in names if name not in others]

    def admit(
        self, batches: Iterable[Numbered], leave: Callable[[Numbered], None], reach: float
    ) -> list[Numbered]:
        """As many batches as can wait at a layer beside its Hessian, from all over the data.

        Args:
            leave: gets each of the others.
            reach: it reads no more than this many batches for each one that fits.
        """
        largest = max([*self.order(), *self.ahead], key=self._needs.__getitem__)
        # As the batches pass from one block to the next, both are loaded.
        held = least = self._needs[largest] + 2.0 * self.space.block_bytes()
        kept: list[tuple[float, int, float, Numbered]] = []  # A heap, with the highest mark first.
        share, moving, count = 1.0, 0.0, 0
        for count, batch in enumerate(batches, 1):
            mark = (count - 1) * _GOLDEN % 1
            waiting, passing = self._cost(batch) if mark < share else (self.budget, 0.0)
            if least + waiting + passing <= self.budget:
                heapq.heappush(kept, (-mark, count, waiting, batch))
                held, moving = held + waiting, max(moving, passing)
            elif kept:
                leave(batch)
            else:
                raise ValueError(
                    f"GPTQ needs {memory.gib(least + waiting + passing)} for layer {largest!r} and "
                    f"one batch, and memory_budget is {memory.gib(self.budget)}. Raise it, use "
                    "smaller batches, or pass error_feedback=False."
                )
            while held + moving > self.budget and len(kept) > 1:
                lowest, _, waiting, batch = heapq.heappop(kept)
                share, held = -lowest, held - waiting
                leave(batch)
            if count >= reach * len(kept):
                break
        self.held, self._is_cut_short = held + moving, count > len(kept)
        if self._is_cut_short:
            warnings.warn(
                f"GPTQ uses only {len(kept)} of {count} batches, spread evenly, as no more fit in "
                f"the memory_budget of {memory.gib(self.budget)}.",
                stacklevel=2,
            )
        return [entry[-1] for entry in sorted(kept, key=operator.itemgetter(1))]

    def spare_in_backward(self) -> float:
        """What a backward pass leaves of `held`. It needs weights, and the output's gradients."""
        space = self.space
        weights = 2 * space.block_bytes() + _WITH_NARROW_COPY * space.bytes_outside_blocks()
        return self.held - weights - _OUTPUT_COPIES * self._output_bytes

    def bears_narrow_products(self, batch: Numbered) -> bool:
        """Whether they are faster here, and hardly change the model's output."""
        space = self.space
        if space.device is None or not narrow.is_native(narrow.NARROW, space.device):
            return False
        expected = outputs.compared(space.run(space.model, batch), None)[0]
        with narrow.NarrowProducts():
            actual = outputs.compared(space.run(space.model, batch), None)[0]
        return [x.shape for x in actual] == [x.shape for x in expected] and all(
            (own - other).std(correction=0) <= _NARROW_ERROR * other.std(correction=0)
            for own, other in zip(actual, expected, strict=True)
        )

    def unreached(self, name: str) -> str:
        """Why a layer has no Hessian."""
        is_table = any(
            kind_of(self.space.model.get_submodule(n)).looks_up for n in self.partners[name]
        )
        within = " within memory_budget" * self._is_cut_short
        return "no gradient reached them" if is_table else f"no batch{within} called them"

    def without_gptq(self, solved: set[str]) -> dict[str, str]:
        """The reason for each such layer. It also warns of them."""
        others = (name for name in (*self.ahead, *self.order()) if name not in solved)
        reasons = self.left_out | {name: self.unreached(name) for name in others}
        for reason in dict.fromkeys(reasons.values()):
            names = [name for name, own in reasons.items() if own == reason]
            warnings.warn(f"no GPTQ for {list_names(names)}, because {reason}.", stacklevel=2)
        return reasons

    @functools.cached_property
    def _runner_bytes(self) -> int:
        return _RUNNER_BYTES + _MODULE_BYTES * len(note_keepers(self.space.model))

    def _cost(self, batch: Numbered) -> tuple[float, float]:
        """The bytes that it holds as it waits, and the further ones as it moves."""
        own = self._footprint(batch)
        return _FRAGMENTATION * own.waiting + 2 * self._runner_bytes + sum(own.sizes), own.moving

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
                output = self.space.run(model, batch)
        self._output_bytes = max(self._output_bytes, sum(_sizes((0, output))))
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

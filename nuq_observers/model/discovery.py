"""Finds a module's products as batches run them, and gives their operands quantizers."""

import dataclasses
import functools
import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.weak import WeakIdKeyDictionary

from nuq_observers import qat
from nuq_observers._support.pickling import pickled
from nuq_observers._support.tracing import is_exporting, statistics_mode
from nuq_observers.model import channels, config
from nuq_observers.nn import hooks, members
from nuq_observers.nn.attention import MIX, SCORES
from nuq_observers.nn.dequantized import Dequantized
from nuq_observers.nn.names import join
from nuq_observers.nn.operands import FLOAT, MATMULS, OPERANDS, OTHER, Call, Operands, operands_of

RUN_FIRST = "products without weights get their quantizers in the first batch, so run one before"
_SOFTMAXES = F.softmax, torch.softmax, Tensor.softmax, torch.special.softmax
# Their other arguments give only a shape or a dtype.
_CASTS = Tensor.to, Tensor.type_as, Tensor.expand_as, Tensor.view_as
# A tensor's origin is this if no input went into it. Otherwise it is a set of (call, the index of
# a product that went into it, whether through a softmax).
_CONSTANT: Any = None
# The operands whose channels get a shift, and whether a scale too. A softmax ignores the keys'
# shift, and the values' shift and scale pass through the mix to its output.
_SCALES = {"key": False, "value": True}


def add_quantizers(
    operands: Operands, index: int, constructor: Any, path: str, is_qat: bool
) -> None:
    """Every flow gives a product's operands their quantizers here."""
    for operand in operands.of(index):
        name = join(path, f"{operand.role}_{index}")
        observer, own = config.observer_of(constructor()), constructor
        if operand.role == "probabilities" and observer is not None and observer.axis is not None:
            # Their shape follows the number of tokens, and each row has a scale already.
            own = functools.partial(constructor, axis=None, per_channel_levels=False)
        quantizer: Any = config.build(own, "activation", name, is_qat)
        if operand.role in _SCALES:
            channels.expect_later(quantizer, _SCALES[operand.role])
        hooks.attach_activation(operand, quantizer, "input")


@pickled
@dataclasses.dataclass
class Finder:
    """What a prepared module does with the products that it turns out to have.

    Attributes:
        constructors: what builds the quantizers, for each kind of product that gets any.
        entries: the entries of the mapping that only products can satisfy, and by which kinds.
        is_known: whether a batch or a stored state has shown the module's products.
        is_closed: whether it is too late for new quantizers.
    """

    path: str
    constructors: dict[str, Any]
    entries: dict[str, tuple[str, ...]]
    is_qat: bool
    is_known: bool = False
    is_closed: bool = False
    versions: tuple[int, ...] | None = None

    def refuse_export(self) -> None:
        if is_exporting():
            raise RuntimeError(f"{RUN_FIRST} exporting the model")

    def begin(self, module: nn.Module, calls: list[Any]) -> "_Finding":
        return _Finding(
            module, self, next((own for own in calls if isinstance(own, _Finding)), None)
        )

    def put(self, module: nn.Module, index: int, kind: str, like: Tensor) -> bool:
        """Makes that the product's kind, if its rule allows. Returns whether it got quantizers."""
        kind, operands = kind if kind in self.constructors else FLOAT, operands_of(module)
        known = [] if operands is None else operands.kinds
        if known[index : index + 1] == [kind] or (operands is None and kind == FLOAT):
            return False
        if self.is_closed and kind != FLOAT:
            raise RuntimeError(
                f"{self.path!r} ran a new product. {RUN_FIRST} wrapping the model in DDP, and let "
                "it take every branch"
            )
        if operands is None:
            if hasattr(module, OPERANDS) or isinstance(module, nn.Sequential | nn.ModuleList):
                raise TypeError(
                    f"{self.path!r} is a list of layers or has an attribute {OPERANDS!r}, and so "
                    "cannot hold quantizers for its products: move them to a module of their own"
                )
            module.add_module(OPERANDS, operands := Operands([]).train(module.training))
        with statistics_mode():
            operands.put(index, kind)
            path = join(self.path, OPERANDS)
            add_quantizers(operands, index, self.constructors.get(kind), path, self.is_qat)
            for operand in operands.of(index):
                operand.to(like.device, torch.float64 if like.dtype is torch.float64 else None)
        if set(operands.kinds) == {FLOAT}:
            delattr(module, OPERANDS)
        return kind != FLOAT


class _Finding(Call):
    """A call that follows where each tensor comes from, and so can tell a product's kind."""

    def __init__(self, module: nn.Module, finder: Finder, outermost: "_Finding | None") -> None:
        super().__init__(module, finder.path)
        self.finder = finder
        self.model: nn.Module = module if outermost is None else outermost.model
        self.origins: Any = WeakIdKeyDictionary() if outermost is None else outermost.origins
        self.unsure: dict[int, tuple[Tensor, Tensor]] = {}  # Scores, if a softmax and a mix follow.
        self.latest: Any = frozenset()
        for buffer in members.buffers(module).values():
            if buffer is not None:
                self.origins.setdefault(buffer, _CONSTANT)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = super().run(func, args, kwargs)
        if not (outputs := _tensors([args[0] if func is Tensor.__setitem__ else result])):
            return result
        inputs = _tensors(args[:1] if func in _CASTS else [*args, *kwargs.values()])
        varying = [own for own in map(self._origin, inputs) if own is not _CONSTANT]
        origin = frozenset().union(*varying) if varying else _CONSTANT
        if varying and func in MATMULS:
            origin = self.latest
        elif varying and func in _SOFTMAXES:
            origin = frozenset((call, index, True) for call, index, _ in origin)
        if inputs and outputs[0] is inputs[0] and inputs[0]._base is not None and varying:
            outputs.append(inputs[0]._base)  # It may have written to a view.
        for output in outputs:
            self.origins[output] = origin
        return result

    def rounded(self, kind: str | None, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        index, self.latest = self.count, frozenset()
        self.count += 1
        if not (a.is_floating_point() and b.is_floating_point()):
            kind = FLOAT
        if kind := kind or self._kind(a, b):
            self._settle(index, kind, a)
        else:
            self.unsure[index], self.latest = (a, b), frozenset([(id(self), index, False)])
            if (known := self._known(index)) == MIX:
                raise self.out_of_order()
            if known == FLOAT and not self.finder.is_known:  # The first batch of QAT rounds too.
                is_like_scores = min(a.dim(), b.dim()) > 2 and b.stride(-2) == 1
                self._put(index, SCORES if is_like_scores else OTHER, a)
        operands = operands_of(self.module)
        return (a, b) if self._known(index) == FLOAT else operands.rounded(index, a, b)

    def end(self) -> None:
        for index in list(self.unsure):
            self._resolve(index, OTHER)
        self.finder.is_known = True
        if (operands := operands_of(self.module)) is not None:
            if len(operands.kinds) < self.count:
                operands.put(self.count - 1, FLOAT)
            if operands.training and torch.is_grad_enabled():
                self._require_optimizer(operands)

    def _kind(self, a: Tensor, b: Tensor) -> str | None:
        """None if only what follows can tell."""
        if _CONSTANT in (origin := self._origin(a), self._origin(b)):
            return FLOAT
        if min(a.dim(), b.dim()) < 2:
            return OTHER
        scores = [(call, index) for call, index, is_soft in origin if is_soft]
        for call, index in sorted(scores):
            if call == id(self) and index in self.unsure:
                self._resolve(index, SCORES)
        return MIX if scores else None

    def _resolve(self, index: int, kind: str) -> None:
        a, b = self.unsure.pop(index)
        if self._settle(index, kind, a, is_guess=not self.finder.is_known):
            with torch.no_grad():  # The new quantizers have missed this batch.
                operands_of(self.module).rounded(index, a, b)

    def _settle(self, index: int, kind: str, like: Tensor, is_guess: bool = False) -> bool:
        if not is_guess and self._known(index) not in (FLOAT, kind):
            raise self.out_of_order()
        return self._put(index, kind, like)

    def _put(self, index: int, kind: str, like: Tensor) -> bool:
        if not self.finder.put(self.module, index, kind, like):
            return False
        # They come late, and so take the switches from a quantizer that was there.
        new = [getattr(own, hooks.ACTIVATION) for own in operands_of(self.module).of(index)]
        around = itertools.chain(self.module.modules(), self.model.modules())
        peer = next((m for m in around if isinstance(m, qat.FakeQuantize) and m not in new), None)
        for quantizer in new if peer is not None else ():
            quantizer.enable_fake_quant(not config.is_switched_off(peer))
        return True

    def _known(self, index: int) -> str:
        operands = operands_of(self.module)
        return FLOAT if operands is None or index >= len(operands.kinds) else operands.kinds[index]

    def _origin(self, x: Tensor) -> Any:
        is_weight = isinstance(x, nn.Parameter | Dequantized)
        return _CONSTANT if is_weight else self.origins.get(x, frozenset())

    def _require_optimizer(self, operands: Operands) -> None:
        """An optimizer that is older than these parameters would leave them out in silence."""
        finder, own = self.finder, next((p for p in operands.parameters() if p.requires_grad), None)
        if own is None or finder.versions == ():
            return
        other = next(p for p in self.model.parameters() if p.requires_grad)
        if hasattr(other, "full_tensor"):  # FSDP2 shows a forward pass only copies.
            return
        now = id(own), own._version, other._version
        before, finder.versions = finder.versions or now, now
        if before[0] == now[0] and before != now:
            finder.versions = ()
            if before[1] == now[1]:
                raise RuntimeError(
                    f"no optimizer trains the scales or levels of the products in {self.name!r}: "
                    f"{RUN_FIRST} building the optimizer"
                )


def _tensors(values: Any) -> list[Tensor]:
    flat = (x for own in values for x in (own if isinstance(own, list | tuple) else [own]))
    return [x for x in flat if isinstance(x, Tensor)]

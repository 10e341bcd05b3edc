"""A private copy of a model to calibrate. It borrows the weights, if need be block by block."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from nuq_observers._support import memory
from nuq_observers.fit import narrow
from nuq_observers.model import batches as batching
from nuq_observers.model import products
from nuq_observers.model.batches import Numbered
from nuq_observers.model.preparation import attach
from nuq_observers.model.rules import Rules
from nuq_observers.model.shelf import Shelf
from nuq_observers.model.watchers import CopyOnWrite, unwatched
from nuq_observers.nn import forwards, members, offload
from nuq_observers.nn.replicas import copy_sharing

_LISTS = nn.ModuleList, nn.Sequential


class Workspace:
    """Nothing that runs here changes the caller's model.

    Attributes:
        model: the float copy, in `eval()`.
        device: where batches go.
        streams: whether weights are elsewhere until their block runs.
        dtype: that of large products, within `narrowing`.
    """

    def __init__(self, model: nn.Module, device: torch.device | None = None) -> None:
        borrowed = {id(p): _borrowed(p) for p in model.parameters()}
        self.model = copy_sharing(model, stand_ins=borrowed).eval()
        self._original = model
        offload.retie(self.model)
        self.weights = weights = offload.Weights(self.model, device)
        tensors = (*self.model.parameters(), *self.model.buffers())
        self.device = device or next(map(weights.home, tensors), None)
        self.streams = streams(self.model, device)
        if self.streams:
            weights.device = self.device
            offload.remove_hooks(self.model)
        for module in self.model.modules():
            # Otherwise each waiting batch would keep the keys and values of every block.
            if getattr(config := vars(module).get("config"), "use_cache", None) is True:
                config.use_cache = False  # type: ignore[union-attr]
            if isinstance(module, nn.TransformerEncoder):  # Nested, it gives zeros for padding.
                module.use_nested_tensor = False
            for key, buffer in members.buffers(module).items() if self.streams else ():
                members.buffers(module)[key] = None if buffer is None else weights.fetch(buffer)
        self.trim, self.dtype = memory.Trimmer(), torch.float32
        self.guard = CopyOnWrite(self.model.parameters())
        self._lent = WeakIdKeyDictionary()  # The placeholder and the version of each loaded weight.

    def prepared(self, rules: Rules) -> tuple[nn.Module, dict[str, Any]]:
        """A second copy, with observers, and the QConfig of each of its layers."""
        twin = copy_sharing(self.model, self.model.parameters())
        finders = products.finders(twin, rules, qat=False)
        attach(twin, chosen := rules.select(twin), inplace=True, qat=False)
        products.attach(twin, finders)
        forwards.require_copyable(self._original, chosen)
        return twin, chosen

    def batches(self, batches: Iterable[Any]) -> Iterator[Numbered]:
        def attempt(*batch: Any) -> None:
            self.run(self.model, batch)

        has_decoder = batching.is_encoder_decoder(self.model)
        return batching.without_padding(batching.each_batch(batches), attempt, has_decoder)

    def run(self, model: nn.Module, batch: Numbered) -> Any:
        """`model` is one of the copies."""
        with self.loading(model), self.guard:
            return batching.run_batch(model, *batch, self.device)

    @contextlib.contextmanager
    def differentiating(self) -> Iterator[None]:
        """cuDNN has no backward pass for a recurrent layer in `eval()`."""
        with torch.enable_grad(), contextlib.ExitStack() as exits:
            if any(isinstance(module, nn.RNNBase) for module in self.model.modules()):
                exits.enter_context(torch.backends.cudnn.flags(enabled=False))
            yield

    def narrowing(self) -> contextlib.AbstractContextManager[Any]:
        """A context that can be entered many times."""
        return contextlib.nullcontext() if self.dtype is torch.float32 else narrow.NarrowProducts()

    def shelving(self, shelf: Shelf) -> contextlib.AbstractContextManager[Any]:
        """What autograd saves goes to `shelf`. Loaded weights are dropped, and loaded again."""
        last: dict[int, Tensor] = {}  # Each expert asks for its whole stack.

        def pack(saved: Tensor) -> Callable[[], Tensor]:
            base = saved if saved._base is None else saved._base
            placeholder, version = self._lent.get(base, (None, None))
            if version == saved._version and base.dtype is saved.dtype:
                offset = int(saved.storage_offset() - base.storage_offset())
                return functools.partial(part_of, placeholder, saved.shape, saved.stride(), offset)
            is_plain = type(saved) is Tensor and saved.layout is torch.strided
            stays = isinstance(base, nn.Parameter) or saved.is_nested or not is_plain
            with unwatched():
                kept = saved.detach() if stays else shelf.put(saved)
            return functools.partial(_unchanged, kept, kept._version, saved.device)

        def part_of(placeholder: Tensor, shape: Any, strides: Any, offset: int) -> Tensor:
            if id(placeholder) not in last:
                last.clear()
                last[id(placeholder)] = self.weights.fetch(placeholder)
            weight = last[id(placeholder)]
            return weight.as_strided(shape, strides, weight.storage_offset() + offset)

        return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())

    def block_bytes(self) -> int:
        """The size of the largest block that has to be loaded."""
        sizes = (sum(p.nbytes for p in b.parameters()) for b in blocks(self.model).values())
        return max(sizes, default=0) * self.streams

    def bytes_outside_blocks(self) -> int:
        """The size of the other weights that have to be loaded, such as a language model's head."""
        inside = {id(p) for block in blocks(self.model).values() for p in block.parameters()}
        return sum(p.nbytes for p in self.model.parameters() if id(p) not in inside) * self.streams

    @contextlib.contextmanager
    def loading(self, model: nn.Module) -> Iterator[None]:
        """Meanwhile a block has its weights while a batch is inside it, and other layers always."""
        if not self.streams:
            yield
            return
        stack = list(blocks(model).values())
        inside = {module for block in stack for module in block.modules()}
        loans = _Loans(self.weights, self._lent)
        with contextlib.ExitStack() as exits:
            exits.callback(loans.end)
            loans.take([module for module in model.modules() if module not in inside])
            for block in stack:
                take = functools.partial(loans.take, list(block.modules()))
                give = functools.partial(loans.give, list(block.modules()))
                exits.enter_context(block.register_forward_pre_hook(take, prepend=True))
                exits.enter_context(block.register_forward_hook(give))
            yield


def streams(model: nn.Module, device: torch.device | str | None) -> bool:
    """Whether the work on `device` loads one layer block at a time."""
    return device is not None or offload.Weights(model).are_offloaded


def blocks(model: nn.Module, is_listed: bool = False) -> dict[str, nn.Module]:
    """The members of the model's outermost lists, and those of a dict that have their like in it.

    A member that is never called, or that alone holds a stack of its own, stands for its blocks.
    """
    is_dict, found = isinstance(model, nn.ModuleDict), {}
    is_listed = isinstance(model, _LISTS) or (is_listed and (is_dict or _only_holds(model)))
    for name, child in model.named_children():
        has_like = _has_like(child, model) and not isinstance(child, nn.Embedding)
        is_member = is_listed or (is_dict and has_like)
        if is_member and not _only_holds(child) and (has_like or not _has_stack(child)):
            found[name] = child
        else:
            found |= {f"{name}.{inner}": own for inner, own in blocks(child, is_member).items()}
    return found


def _only_holds(module: nn.Module) -> bool:
    return isinstance(module, _LISTS) or type(module).forward is nn.Module.forward


def _has_like(child: nn.Module, parent: nn.Module) -> bool:
    return any(type(other) is type(child) and other is not child for other in parent.children())


def _has_stack(module: nn.Module) -> bool:
    """Whether a list of its own holds several composite modules, all of one class."""
    lists = (child for child in module.children() if isinstance(child, (*_LISTS, nn.ModuleDict)))
    members = (
        [type(m) for m in own.children() if any(True for _ in m.children())] for own in lists
    )
    return any(len(classes) > len(set(classes)) == 1 for classes in members)


def _unchanged(kept: Tensor, version: int, device: torch.device) -> Tensor:
    if kept._version != version:  # Autograd does not check what a hook has packed.
        raise RuntimeError("a tensor that it needs has been changed in place")
    return kept.to(device)


class _Loans:
    """Counts the users of each module's weights. The methods serve as hooks."""

    def __init__(self, weights: offload.Weights, lent: WeakIdKeyDictionary) -> None:
        self.weights, self.lent = weights, lent
        self.users: collections.Counter[nn.Module] = collections.Counter()
        self.placeholders: dict[nn.Module, dict[str, Any]] = {}

    def take(self, modules: list[nn.Module], *call: Any) -> None:
        loaded: dict[int, nn.Parameter] = {}
        self.users.update(modules)
        for module in (m for m in modules if m not in self.placeholders):
            self.placeholders[module] = dict(members.parameters(module))
            for key, p in module.named_parameters(recurse=False, remove_duplicate=False):
                if id(p) not in loaded:
                    with unwatched():
                        loaded[id(p)] = own = nn.Parameter(self.weights.fetch(p), False)
                    self.lent[own] = p, own._version
                members.parameters(module)[key] = loaded[id(p)]

    def give(self, modules: list[nn.Module], *call: Any) -> None:
        self.users.subtract(modules)
        for module in modules:
            if not self.users[module]:
                members.parameters(module).update(self.placeholders.pop(module))

    def end(self) -> None:
        for module, parameters in self.placeholders.items():
            members.parameters(module).update(parameters)


def _borrowed(parameter: nn.Parameter) -> nn.Parameter:
    if type(parameter) is not nn.Parameter:
        return parameter
    twin = nn.Parameter(parameter.data, False)
    vars(twin).update(vars(parameter))
    return twin

"""Watches the operators of a forward pass: for writes to parameters, memory and products."""

import collections
import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

unwatched = _disable_current_modes
_PRODUCTS = torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm


class _Watcher(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


class CopyOnWrite(_Watcher):
    """Gives borrowed parameters memory of their own, just before anything writes to them."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__()
        self.borrowed: dict[int, list[Tensor]] = collections.defaultdict(list)
        self.copies: dict[int, torch.UntypedStorage] = {}
        self.originals = []  # Held, so that no other tensor gets their addresses.
        for parameter in parameters:
            for storage in _storages(parameter):
                self.borrowed[storage.data_ptr()].append(parameter)
                self.originals.append(storage)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, kwargs = getattr(func, "_schema", None), kwargs or {}
        if schema is not None and schema.is_mutable:
            for place, argument in enumerate(schema.arguments):
                if argument.alias_info is not None and argument.alias_info.is_write:
                    value = args[place] if place < len(args) else kwargs.get(argument.name)
                    for tensor in pytree.tree_leaves(value):
                        self._own(tensor)
        return func(*args, **kwargs)

    def _own(self, tensor: Any) -> None:
        for storage in _storages(tensor):
            if (address := storage.data_ptr()) in self.borrowed:
                if address not in self.copies:
                    self.copies[address] = storage.clone()
                for each in (tensor, *self.borrowed[address]):
                    place = each.storage_offset(), each.shape, each.stride()
                    each.data = each.new_empty(0).set_(self.copies[address], *place)
                self.borrowed[address] = []


class LiveBytes(_Watcher):
    """Counts the memory that operators have allocated, and that is still in use."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        known = {storage.data_ptr() for storage in _storages((args, kwargs))}
        result = func(*args, **kwargs or {})
        for storage in _storages(result):
            if storage.data_ptr() not in known:
                known.add(storage.data_ptr())
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)


class Multiplicands(_Watcher):
    """Shows what weights multiply inside an operation, such as attention or a recurrence."""

    def __init__(self) -> None:
        super().__init__()
        self.watched: list[tuple[torch.nn.Module, str, Callable[[Tensor, slice], None]]] = []

    def watch(self, layer: torch.nn.Module, key: str, see: Callable[[Tensor, slice], None]) -> None:
        """`see` gets the input of each product, and the rows of the weight that take part."""
        self.watched.append((layer, key, see))

    @contextlib.contextmanager
    def unfused(self) -> Iterator[None]:
        """Watches, while torch does without the kernels that would hide the products."""
        backends: Any = torch.backends
        before = (
            backends.mkldnn.enabled,
            backends.cudnn.enabled,
            backends.mha.get_fastpath_enabled(),
        )
        if any(isinstance(layer, torch.nn.RNNBase) for layer, _, _ in self.watched):
            backends.mkldnn.enabled = backends.cudnn.enabled = False
        backends.mha.set_fastpath_enabled(False)
        try:
            with self:
                yield
        finally:
            backends.mkldnn.enabled, backends.cudnn.enabled = before[:2]
            backends.mha.set_fastpath_enabled(before[2])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "overloadpacket", None) in _PRODUCTS and args[-2].numel():
            for layer, key, see in self.watched:
                if (rows := _rows_in(getattr(layer, key), args[-1].mT)) is not None:
                    see(args[-2], rows)
        return func(*args, **kwargs or {})


def _rows_in(weight: Tensor, part: Tensor) -> slice | None:
    """The rows of `weight` that `part` is a view of, perhaps repeated for a batch."""
    if part.shape[-1] != weight.shape[1] or part.device != weight.device:
        return None
    first, rest = divmod(part.data_ptr() - weight.data_ptr(), weight.stride(0) * weight.itemsize)
    is_inside = not rest and 0 <= first <= len(weight) - part.shape[-2]
    is_alike = part.stride(-1) == weight.stride(1) or weight.shape[1] == 1
    return slice(first, first + part.shape[-2]) if is_inside and is_alike else None


def _storages(tree: Any) -> Iterator[torch.UntypedStorage]:
    for leaf in pytree.tree_leaves(tree):
        is_plain = type(leaf) in (Tensor, torch.nn.Parameter) and leaf.layout is torch.strided
        if is_plain and not leaf.is_meta and leaf.numel():
            yield leaf.untyped_storage()

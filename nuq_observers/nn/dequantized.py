"""What reading a packed layer's weight gives: an ordinary tensor, but that it notices writes."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from nuq_observers._support import torch_c


@dataclasses.dataclass
class _Reading:
    values: Tensor
    source: object
    on_write: Callable[[Tensor], None] | None  # None once the layer holds `values` itself.

    def written(self) -> None:
        if self.on_write is not None:
            self.on_write(self.values)
            self.on_write = None


class Dequantized(Tensor):
    """Its views and its `.data` are watched too. All other results are plain tensors."""

    _reading: _Reading
    _is_whole = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_c.subclasses_disabled():
            own = [t for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, Dequantized)]
            versions = [tensor._version for tensor in own]
            result = func(*args, **kwargs or {})
            for tensor, version in zip(own, versions, strict=True):
                if tensor._version != version:
                    tensor._reading.written()
            if not isinstance(result, Tensor | tuple | list):
                return result
            return pytree.tree_map_only(Tensor, lambda t: _watched_if_view(t, own), result)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if not self._is_whole:
            Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
            return
        if values.shape != self.shape:
            raise ValueError(f"the weight has the shape {self.shape}, got {values.shape}")
        own, values = plain(self), plain(values)
        if own.is_set_to(values):  # As after `.data += x`.
            return
        if self._reading.on_write is None:
            own.copy_(values.detach())
        else:
            self._reading.values = values.detach()
            self._reading.written()
            Tensor.data.__set__(self, values)  # type: ignore[attr-defined]

    def numpy(self, *, force: bool = False) -> Any:
        array = plain(self).numpy(force=force)
        array.flags.writeable = False  # Such a write could not be noticed.
        return array

    def __array__(self, dtype: Any = None) -> Any:
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(plain(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)


def watched(values: Tensor, source: object, on_write: Callable[[Tensor], None]) -> Tensor:
    """`on_write` gets the new values after the first write. Later writes go to the same memory."""
    tensor = _watch(values, _Reading(values, source, on_write))
    tensor._is_whole = True
    return tensor


def source_of(tensor: object) -> object:
    """What `tensor` is an unchanged reading of, or None."""
    is_reading = isinstance(tensor, Dequantized) and tensor._is_whole and tensor._reading.on_write
    return tensor._reading.source if is_reading else None  # type: ignore[attr-defined]


def plain(tensor: Tensor) -> Tensor:
    with torch_c.subclasses_disabled():
        return tensor.as_subclass(Tensor) if isinstance(tensor, Dequantized) else tensor


def _watch(values: Tensor, reading: _Reading) -> Dequantized:
    tensor = values.as_subclass(Dequantized)
    tensor._reading = reading
    return tensor


def _watched_if_view(result: Tensor, inputs: list[Dequantized]) -> Tensor:
    if not isinstance(result, Dequantized):
        for tensor in inputs:
            if torch_c.shares_memory(result, tensor):
                return _watch(result, tensor._reading)
    return result

"""Parses a GGUF file. The gguf package believes every count and offset, and this checks them."""

import math
import struct
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValue
from gguf import GGUFValueType as Value

from nuq_observers.storage import files

Tensors = dict[str, tuple[gguf.GGMLQuantizationType, tuple[int, ...], np.ndarray]]
# Far more than any model has, and few enough to walk through in seconds.
_MOST_ENTRIES, _MOST_ITEMS, _MOST_DIMENSIONS = 2**18, 2**23, 4


def read(path: files.AnyPath) -> tuple[Tensors, dict[str, GGUFValue]]:
    """The type, shape and bytes of each tensor, which are still on the disk, and the metadata."""
    files.check_source(path)
    try:
        return _parse(np.memmap(path, mode="r"))
    except ValueError as error:
        raise ValueError(f"cannot load {path}: it is cut off, or not GGUF ({error})") from error


def values(tensor: tuple[Any, ...]) -> np.ndarray:
    kind, shape, data = tensor
    try:
        return gguf.dequantize(data, kind).reshape(shape)
    except NotImplementedError as error:
        raise ValueError(f"the gguf package cannot decode {kind.name}") from error


def _parse(data: np.ndarray) -> tuple[Tensors, dict[str, GGUFValue]]:
    cursor = _Cursor(data)
    if cursor.unpack("4sI") not in ((b"GGUF", 2), (b"GGUF", 3)):
        raise ValueError("it does not start as a little-endian file of version 2 or 3")
    tensor_count, field_count = cursor.unpack("QQ")
    if tensor_count + field_count > _MOST_ENTRIES:
        raise ValueError("it claims too many entries")
    fields, places = (
        cursor.table(field_count, cursor.value),
        cursor.table(tensor_count, cursor.place),
    )
    alignment = getattr(fields.get("general.alignment"), "value", gguf.GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        raise ValueError("its alignment is no power of two")
    start = cursor.offset + -cursor.offset % alignment
    tensors: Any = dict.fromkeys(places)  # In the order of the header.
    for name, (offset, size, kind, shape) in sorted(places.items(), key=lambda item: item[1]):
        if offset % alignment or start + offset < cursor.offset:
            raise ValueError(f"{name!r} overlaps another tensor, or is not aligned")
        cursor.offset = start + offset
        tensors[name] = kind, shape, data[cursor.take(math.prod(size))].reshape(size)
    return tensors, fields


class _Cursor:
    def __init__(self, data: np.ndarray) -> None:
        self.data, self.offset, self.items = data.data, 0, 0

    def take(self, size: int) -> slice:
        start, self.offset = self.offset, self.offset + size
        if self.offset > len(self.data):
            raise ValueError(f"{size:,} bytes at {start:,} lie past the end")
        return slice(start, self.offset)

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.data[self.take(struct.calcsize(f"<{layout}"))])

    def table(self, count: int, read: Any) -> dict[str, Any]:
        entries = {}
        for _ in range(count):
            if (name := self.text()) in entries:
                raise ValueError(f"it has {name!r} twice")
            entries[name] = read()
        return entries

    def text(self) -> str:
        return str(self.data[self.take(*self.unpack("Q"))], "utf-8", "replace")

    def value(self) -> GGUFValue:
        """The strings of an array stay bytes, as tokens need not be UTF-8."""
        kind, count = Value(*self.unpack("I")), 1
        if kind == Value.STRING:
            return GGUFValue(self.text(), kind)
        if is_array := kind == Value.ARRAY:
            kind, count = Value(*self.unpack("I")), *self.unpack("Q")
        if kind == Value.ARRAY:
            raise ValueError("it has an array of arrays")
        if kind == Value.STRING:
            self._count(count)
            texts = [bytes(self.data[self.take(*self.unpack("Q"))]) for _ in range(count)]
            return GGUFValue(texts, Value.ARRAY, kind)
        dtype = np.dtype(gguf.GGUFReader.gguf_scalar_to_np[kind])
        numbers = np.frombuffer(self.data[self.take(count * dtype.itemsize)], dtype)
        self._count(count)
        if is_array:
            return GGUFValue(numbers.tolist(), Value.ARRAY, kind)
        return GGUFValue(numbers.item(), kind)

    def _count(self, items: int) -> None:
        self.items += items
        if self.items > _MOST_ITEMS:
            raise ValueError("it claims too many values")

    def place(self) -> tuple[Any, ...]:
        """A tensor's offset, shape in bytes, type and shape."""
        if (count := self.unpack("I")[0]) > _MOST_DIMENSIONS:
            raise ValueError(f"a tensor has {count} dimensions")
        shape, (number, offset) = self.unpack(f"{count}Q")[::-1], self.unpack("IQ")
        kind = gguf.GGMLQuantizationType(number)
        return offset, gguf.quant_shape_to_byte_shape(shape or (1,), kind), kind, shape

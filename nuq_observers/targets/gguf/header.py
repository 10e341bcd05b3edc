"""Parses a GGUF file. The gguf package believes every count and offset, and this checks them."""

import math
import struct
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType as Value

Tensors = dict[str, tuple[gguf.GGMLQuantizationType, tuple[int, ...], np.ndarray]]
# Far more than any model has, and few enough to walk through in seconds.
_MOST_ENTRIES, _MOST_STRINGS, _MOST_DIMENSIONS = 2**18, 2**22, 4


def parse(data: np.ndarray) -> tuple[Tensors, dict[str, Any]]:
    """From a file's bytes: the type, shape and bytes of each tensor, and the metadata."""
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
    alignment = fields.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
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
        self.data, self.offset, self.strings = data.data, 0, 0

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

    def value(self) -> Any:
        """An array of strings is passed over, and gives None."""
        kind, count = Value(*self.unpack("I")), 1
        if kind == Value.STRING:
            return self.text()
        if is_array := kind == Value.ARRAY:
            kind, count = Value(*self.unpack("I")), *self.unpack("Q")
        if kind == Value.ARRAY:
            raise ValueError("it has an array of arrays")
        if kind == Value.STRING:
            self.strings += count
            if self.strings > _MOST_STRINGS:
                raise ValueError("it claims too many strings")
            for _ in range(count):
                self.take(*self.unpack("Q"))
            return None
        dtype = np.dtype(gguf.GGUFReader.gguf_scalar_to_np[kind])
        numbers = np.frombuffer(self.data[self.take(count * dtype.itemsize)], dtype)
        return numbers if is_array else numbers.item()

    def place(self) -> tuple[Any, ...]:
        """A tensor's offset, shape in bytes, type and shape."""
        if (count := self.unpack("I")[0]) > _MOST_DIMENSIONS:
            raise ValueError(f"a tensor has {count} dimensions")
        shape, (number, offset) = self.unpack(f"{count}Q")[::-1], self.unpack("IQ")
        kind = gguf.GGMLQuantizationType(number)
        return offset, gguf.quant_shape_to_byte_shape(shape or (1,), kind), kind, shape

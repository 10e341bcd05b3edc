"""The bytes that travel. docs/format.md describes them."""

import math
import struct
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from nuq_observers import ops
from nuq_observers._kernels.abi import DTYPES
from nuq_observers.compress.selection import Marks, Positions
from nuq_observers.formats import compute_dtype, packed_size

FORMAT_VERSION = 1
_MAGIC = b"NQ"
# The magic, version, dtype and dimensions, then the check and the message's length.
_HEADER, _SIDE = struct.Struct("<2sBBBIq"), struct.Struct("<q")
_MOST_DIMENSIONS = 64
# Shorter messages are padded, so that a few damaged bytes cannot claim a huge tensor.
_MOST_VALUES_PER_BYTE = 2048
_DTYPE_OF = {code: dtype for dtype, code in DTYPES.items()}


class Message:
    """A compressed tensor, as a compressor's `compress` returns it.

    Attributes:
        shape: that of the tensor.
        dtype: that of the tensor.
    """

    def __init__(self, data: Tensor, shape: Sequence[int], dtype: torch.dtype, check: int) -> None:
        self._data, self._check = data, check
        self.shape, self.dtype = torch.Size(shape), dtype

    @property
    def nbytes(self) -> int:
        """All that travels, the header included."""
        return len(self._data)

    def to_tensor(self) -> Tensor:
        """The message as one uint8 vector. It is not a copy."""
        return self._data

    @classmethod
    def from_tensor(cls, data: Tensor) -> "Message":
        """Reads what `to_tensor` gave. A message that is cut off or damaged is a ValueError."""
        if not isinstance(data, Tensor) or data.layout is not torch.strided:
            raise TypeError(f"a message must be a dense tensor, got {type(data).__name__}")
        if data.dtype is not torch.uint8 or data.dim() != 1:
            raise TypeError(f"a message is a uint8 vector, got {data.dtype} {tuple(data.shape)}")
        head = bytes(data[: _header_size(_MOST_DIMENSIONS)].tolist())
        if len(head) < _HEADER.size:
            raise ValueError(f"the message is cut off: its {len(head)} bytes hold no whole header")
        magic, version, dtype, dimensions, check, length = _HEADER.unpack_from(head)
        if magic != _MAGIC:
            raise ValueError(f"this is no message: it starts with {magic!r}, not {_MAGIC!r}")
        if version != FORMAT_VERSION:
            raise ValueError(
                f"the message has format version {version}, and this release reads version "
                f"{FORMAT_VERSION}"
            )
        if length != len(data):
            fault = "cut off" if length > len(data) else "too long"
            raise ValueError(f"the message is {fault}: it has {len(data)} bytes of {length}")
        if dtype not in _DTYPE_OF or _header_size(dimensions) > len(head):
            raise damaged(f"its header has dtype {dtype} and {dimensions} dimensions")
        shape = struct.unpack_from(f"<{dimensions}q", head, _HEADER.size)
        if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**60:
            raise damaged(f"its header has the shape {shape}")
        if math.prod(shape) // _MOST_VALUES_PER_BYTE > length:
            raise damaged(f"{length} bytes cannot hold the shape {shape}")
        return cls(data.contiguous(), shape, _DTYPE_OF[dtype], check)

    def __repr__(self) -> str:
        return f"Message(shape={tuple(self.shape)}, dtype={self.dtype}, nbytes={self.nbytes})"


def is_from(message: Message, settings: bytes) -> bool:
    return message._check == _check_of(message.shape, message.dtype, settings)


def damaged(reason: str) -> ValueError:
    return ValueError(f"the message is damaged: {reason}")


class Writer:
    """Collects the parts of the message for `x`. A `Reader` takes them in the same order.

    It starts with the values at the places `unusual`, which travel as they are.
    """

    def __init__(self, x: Tensor, unusual: Tensor) -> None:
        self._shape, self.dtype, self._device = x.shape, x.dtype, x.device
        self._parts: list[Tensor] = []
        self.positions(unusual, x.numel())
        if len(unusual):
            self.values(x.flatten()[unusual])

    def values(self, values: Tensor) -> None:
        if values.numel():
            self._parts.append(values.to(self._device).contiguous().view(-1).view(torch.uint8))

    def count(self, count: int) -> None:
        """A byte for zero, which is by far the most common, and otherwise nine."""
        self._parts.append(self._bytes(b"\1" + _SIDE.pack(count) if count else b"\0"))

    def codes(self, codes: Tensor, bits: int) -> None:
        """Codes wider than a byte go as one plane for each byte, the lowest first."""
        for shift in range(0, bits, 8):
            plane = codes if codes.dtype is torch.uint8 else (codes >> shift).to(torch.uint8)
            self.values(ops.pack(plane, min(bits - shift, 8)))

    def positions(self, positions: Tensor, size: int) -> None:
        """Increasing positions below `size`, in about ``2 + log2(size / count)`` bits each.

        This is Elias-Fano coding: the low bits as they are, and the gaps of the rest in unary.
        """
        self.count(count := len(positions))
        if count:
            low_bits, length = _position_layout(count, size)
            if low_bits:
                self.codes(positions, low_bits)
                positions = (positions >> low_bits).add_(torch.arange(count, device=self._device))
            marks = torch.zeros(length, dtype=torch.uint8, device=self._device)
            self.codes(marks.index_fill_(0, positions, 1), 1)

    def marks(self, marks: Marks) -> None:
        """The same bytes as `positions`."""
        if _is_dense(marks.length, marks.size):
            self.count(marks.length)
            self.values(marks.bitmap)
        else:
            self.positions(marks.positions(), marks.size)

    def finish(self, settings: bytes) -> Message:
        shape, dtype = self._shape, self.dtype
        if len(shape) > _MOST_DIMENSIONS:
            raise ValueError(f"a message holds {_MOST_DIMENSIONS} dimensions, got {len(shape)}")
        length = _header_size(len(shape)) + sum(map(len, self._parts))
        if (missing := math.prod(shape) // _MOST_VALUES_PER_BYTE - length) > 0:
            self._parts.append(self._bytes(bytes(missing)))
            length += missing
        check = _check_of(shape, dtype, settings)
        header = _HEADER.pack(_MAGIC, FORMAT_VERSION, DTYPES[dtype], len(shape), check, length)
        data = torch.cat([self._bytes(header + b"".join(map(_SIDE.pack, shape))), *self._parts])
        return Message(data, shape, dtype, check)

    def _bytes(self, content: bytes) -> Tensor:
        return torch.frombuffer(bytearray(content), dtype=torch.uint8).to(self._device)


class Reader:
    """Takes a message apart. It checks every size against the bytes left before it allocates."""

    def __init__(self, message: Message, settings: bytes) -> None:
        if not is_from(message, settings):
            raise ValueError(
                "the message comes from a compressor with another method or other options, "
                "or its header is damaged"
            )
        self._data, self._position = message._data, _header_size(len(message.shape))
        self.dtype, self.compute_dtype = message.dtype, compute_dtype(message.dtype)
        self._least_length = message.shape.numel() // _MOST_VALUES_PER_BYTE

    def values(self, dtype: torch.dtype, count: int) -> Tensor:
        start, end = self._position, self._position + count * dtype.itemsize
        if end > len(self._data):
            raise damaged(f"its contents need {end} bytes, and it has {len(self._data)}")
        part, self._position = self._data[start:end], end
        if not count:
            return part.new_empty(0, dtype=dtype)
        return part if dtype is torch.uint8 else part.clone().view(dtype)  # A copy is aligned.

    def finite(self, count: int) -> Tensor:
        values = self.values(self.compute_dtype, count)
        if not values.isfinite().all():
            raise damaged("one of its scales or levels is not finite")
        return values

    def count(self, most: int) -> int:
        if not (flag := int(self.values(torch.uint8, 1))):
            return 0
        count = int(self.values(torch.int64, 1))
        if flag != 1 or not 0 < count <= most:
            raise damaged(f"it lists {count} of {most} values")
        return count

    def packed(self, bits: int, count: int) -> Tensor:
        return self.values(torch.uint8, packed_size(count, bits))

    def codes(self, bits: int, count: int) -> Tensor:
        widths = [min(bits - shift, 8) for shift in range(0, bits, 8)]
        codes, *higher = (ops.unpack(self.packed(width, count), width, count) for width in widths)
        for byte, plane in enumerate(higher, 1):
            codes = codes | plane.int() << 8 * byte
        return codes

    def selection(self, size: int) -> Marks | Positions:
        if not (count := self.count(size)):
            return Positions(self._data.new_empty(0, dtype=torch.int64))
        low_bits, length = _position_layout(count, size)
        low = self.codes(low_bits, count) if low_bits else None
        marks = Marks.counted(self.packed(1, length), length)
        if marks.length != count:
            raise damaged(f"it has {marks.length} positions for {count} values")
        if low is None:
            return marks
        positions = marks.positions().sub_(torch.arange(count, device=low.device))
        positions.bitwise_left_shift_(low_bits).bitwise_or_(low)
        if positions[-1] >= size or (positions[1:] <= positions[:-1]).any():
            raise damaged("its positions are out of order or out of range")
        return Positions(positions)

    def finish(self) -> None:
        if max(self._position, self._least_length) != len(self._data):
            raise damaged(f"its contents take {self._position} of its {len(self._data)} bytes")


def _header_size(dimensions: int) -> int:
    return _HEADER.size + dimensions * _SIDE.size


def _check_of(shape: Sequence[int], dtype: torch.dtype, settings: bytes) -> int:
    return zlib.crc32(bytes([DTYPES[dtype]]) + b"".join(map(_SIDE.pack, shape)) + settings)


def _is_dense(count: int, size: int) -> bool:
    return 4 * count > size


def _position_layout(count: int, size: int) -> tuple[int, int]:
    """The low bits of each position, and the length of the bitmap. Dense ones are a plain one."""
    if _is_dense(count, size):
        return 0, size
    low_bits = min((size // count).bit_length() - 1, 8)
    return low_bits, count + (size - 1 >> low_bits)

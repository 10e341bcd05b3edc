"""What all compressors share."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from nuq_observers._kernels import reference
from nuq_observers._support import checks
from nuq_observers._support.devices import in_float64
from nuq_observers.compress.message import Message, Reader, Writer
from nuq_observers.formats import compute_dtype

STATE_VERSION = 1
# Values within this factor of overflowing travel as they are, so that no norm or sum overflows.
_HEADROOM = 2.0**24
# Builds the values, once the whole message has proved sound.
Decoder = Callable[[], Tensor]


class Compressor:
    """Turns tensors into messages and back. `create` makes one.

    NaN, infinities and attention masks travel as they are, and harm no other value.

    Attributes:
        name: the method.
        unbiased: whether the mean of many results is the tensor itself.
    """

    _Options: ClassVar[Any]
    unbiased = True
    # Whether a sum of messages can be compressed again, and is then no larger than one.
    _reducible = True
    # Whether it sends only values that are there, even with a residual added.
    _keeps_zeros = False

    def __init__(self, name: str, options: Any) -> None:
        self.name, self._options = name, options
        self._settings = json.dumps([name, vars(options)], sort_keys=True).encode()

    @torch.no_grad()
    def compress(self, x: Tensor, generator: torch.Generator | None = None) -> Message:
        """`x` may have any shape and float dtype. Random choices come from `generator`."""
        return self._compose(x, generator).finish(self._settings)

    def _compose(self, x: Tensor, generator: torch.Generator | None) -> Writer:
        values, unusual = ordinary_values(x)
        writer = Writer(x, unusual)
        if len(values):
            self._write(writer, values, generator)
        return writer

    def decompress(self, message: Message) -> Tensor:
        """The tensor, in its shape and dtype. Any compressor with the same options can do this."""
        if not isinstance(message, Message):
            raise TypeError(
                f"message must be a Message, got {type(message).__name__}: "
                "Message.from_tensor reads the bytes"
            )
        return self._decode(message, message.dtype)

    def _decode(self, message: Message, dtype: torch.dtype) -> Tensor:
        reader, size = Reader(message, self._settings), message.shape.numel()
        unusual = reader.selection(size).positions()
        kept, count = reader.values(message.dtype, len(unusual)), size - len(unusual)
        decode = self._read(reader, count) if count else kept[:0].clone
        reader.finish()
        values = decode()
        if values.dtype is not dtype:
            values = reference.narrow(values, dtype)
        if len(unusual):
            usual = unusual.new_ones(size, dtype=torch.bool).index_fill_(0, unusual, False)
            whole = values.new_empty(size).masked_scatter_(usual, values)
            values = whole.index_copy_(0, unusual, kept.to(dtype))
        return values.view(message.shape)

    @torch.no_grad()
    def expected_variance(self, x: Tensor | None = None) -> float:
        """``E|decompressed - x|^2 / |x|^2``, which for a biased method is its squared error.

        Without `x`, an adaptive method gives what its last fit expects of the data that it saw.
        """
        if x is None:
            return self._fitted_variance()
        values = in_float64(ordinary_values(x)[0])
        if not values.any():
            return 0.0
        values = values / values.abs().max()
        return self._squared_error(values) / float(values.square().sum())

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values, which ``torch.load(weights_only=True)`` reads."""
        return {"version": STATE_VERSION, "name": self.name, "options": dict(vars(self._options))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes the state of a compressor with the same options. An error changes nothing."""
        with checks.loading("the compressor's state"):
            checks.version(state["version"], STATE_VERSION)
            own = {"name": self.name, **vars(self._options)}
            for key, saved in {"name": state["name"], **state["options"]}.items():
                if saved != own.get(key):
                    raise ValueError(f"it has {key}={saved!r}, and this one {own.get(key)!r}")
            self._restore(state)

    def __repr__(self) -> str:
        options = (f"{key}={value!r}" for key, value in dataclasses.asdict(self._options).items())
        return f"compress.create({', '.join([repr(self.name), *options])})"

    # What a method provides. `values` is a finite vector in the compute dtype, and is not empty.

    def _write(self, writer: Writer, values: Tensor, generator: torch.Generator | None) -> None:
        raise NotImplementedError

    def _read(self, reader: Reader, count: int) -> Decoder:
        raise NotImplementedError

    def _squared_error(self, values: Tensor) -> float:
        """The expected total. As given here, it is that of a method that draws nothing."""
        return float((self.decompress(self.compress(values)) - values).square().sum())

    def _fitted_variance(self) -> float:
        raise TypeError(f"{self.name} fits nothing, so expected_variance needs a tensor")

    def _restore(self, state: Mapping[str, Any]) -> None:
        pass

    def _for_error_feedback(self) -> "Compressor":
        return self


# What the DDP hook needs of a compressor, and its users do not


def decode(compressor: Compressor, message: Message, dtype: torch.dtype) -> Tensor:
    """`decompress`, into a dtype that may be wider than the message's."""
    return compressor._decode(message, dtype)


def is_reducible(compressor: Compressor) -> bool:
    return compressor._reducible


def keeps_zeros(compressor: Compressor) -> bool:
    return compressor._keeps_zeros


def for_error_feedback(compressor: Compressor) -> Compressor:
    return compressor._for_error_feedback()


def options_class(cls: type[Compressor]) -> Any:
    return cls._Options


# What the methods share


def as_vector(x: Tensor) -> Tensor:
    checks.readable("x", x)
    return x.detach().resolve_neg().contiguous().view(-1)


def surely_usual(dtype: torch.dtype) -> float:
    """No value up to this magnitude travels as it is."""
    largest, computable = torch.finfo(dtype).max, torch.finfo(compute_dtype(dtype)).max
    return min(largest / 64 * 63, computable / _HEADROOM / 2)


def ordinary_values(x: Tensor) -> tuple[Tensor, Tensor]:
    """The values that are compressed, as a vector in the compute dtype, and the others' places."""
    values = as_vector(x)
    unusual = values.new_empty(0, dtype=torch.int64)
    if len(values) and not _is_usual(torch.stack(values.aminmax())).all():
        usual = _is_usual(values)
        values, unusual = values[usual], (~usual).nonzero()[:, 0]
    return values.to(compute_dtype(x.dtype)), unusual


def _is_usual(x: Tensor) -> Tensor:
    wide = compute_dtype(x.dtype)
    return reference.is_ordinary(x) & (x.to(wide).abs() < torch.finfo(wide).max / _HEADROOM)


def each_bucket(reduce: Callable[..., Tensor], size: int, *vectors: Tensor) -> Tensor:
    """`reduce` takes a matrix of buckets from each vector. The last bucket may be short."""
    count = len(vectors[0])
    whole = count // size * size
    parts = [reduce(*(vector[:whole].view(-1, size) for vector in vectors))] if whole else []
    if whole < count:
        parts.append(reduce(*(vector[None, whole:] for vector in vectors)))
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def l2_norms(rows: Tensor) -> Tensor:
    """Each row's norm, at any magnitude."""
    norms, limits = torch.linalg.vector_norm(rows, dim=1), torch.finfo(rows.dtype)
    doubtful = ((norms < limits.tiny**0.4) | norms.isinf()).nonzero()[:, 0]
    if len(doubtful):  # Their squares may have left the dtype's range.
        rows = rows[doubtful]
        reach = rows.abs().amax(1, keepdim=True)
        scaled = torch.linalg.vector_norm(rows / reach.where(reach > 0, 1), dim=1)
        norms[doubtful] = scaled * reach[:, 0]
    return norms

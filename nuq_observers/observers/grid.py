"""A fit as a value, and as the buffers of a module."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nuq_observers._support import seals
from nuq_observers._support.tracing import statistics_mode
from nuq_observers.fit.channels import stack_tables
from nuq_observers.formats import compute_dtype

Shape = tuple[int, ...]
Padded = tuple[Tensor, Tensor, Tensor]  # Levels with their last repeated, scale and absmax.
BUFFERS = "levels", "scale", "absmax", "status"
# A weight's scales follow its absmax; stay as they are; or stay until a weight gives that absmax.
FOLLOWING, PINNED, UNANCHORED = range(3)
NARROW_DTYPES = None, torch.float16, torch.bfloat16
_STAMPS = 4096  # Their squares are exact in float32.


class Fit(NamedTuple):
    """Levels and scales as they were fitted. A weight's has each block's absmax at that time."""

    levels: Tensor
    scale: Tensor | None
    absmax: Tensor | None = None
    stretch: float = 1.0


class Status(NamedTuple):
    """What the buffer `status` says of the others. Before the first fit all is zero.

    Tools that average a model's weights average its buffers too, and a mean of fits is no fit. The
    stamps are a checksum of the fit. A mean of different ones never has the mean square, and `mass`
    is the share of fits in the mean.
    """

    mass: float = 0
    stamp: float = 0
    square: float = 0
    second_stamp: float = 0
    second_square: float = 0
    level_count: float = 0
    stretch: float = 0
    stretch_size: float = 0
    trained: float = 0
    adopted: float = 0  # The fit came from a converted model, and is never replaced.
    anchor: float = FOLLOWING
    # In NARROW_DTYPES: what training saw of the weight and the parameters, if it was a cast copy.
    narrow_weight: float = 0
    narrow_parameters: float = 0

    @property
    def is_averaged(self) -> bool:
        pairs = (self.stamp, self.square), (self.second_stamp, self.second_square)
        is_exact = self.mass == 1 and all(a % 1 == 0 and a * a == b for a, b in pairs)
        return self.mass > 0 and not is_exact

    def without_averaging(self) -> "Status":
        mean = Status(*(value / self.mass for value in self))
        whole = Status(*map(round, mean))
        size = float(np.copysign(mean.stretch_size, mean.stretch))
        return whole._replace(stretch=size, stretch_size=abs(size), trained=mean.trained > 0)


Snapshot = tuple[Padded, Status]


class StoredFit:
    """The fit in a module's buffers. Writes are in place, and the levels are padded to one length.

    Attributes:
        status: the host's copy, as of the last `read` or `write`.
        aside: levels, scale and absmax that serve in place of the buffers', if any.
        changes: counts those of the fit in use.
    """

    changes = 0

    def __init__(self, buffers: dict[str, Tensor], capacity: int) -> None:
        self.buffers, self.capacity = buffers, capacity
        with statistics_mode():
            for name, shape in zip(BUFFERS, self._shapes((), ()), strict=True):
                empty = torch.zeros(shape, dtype=torch.float32, device="cpu")
                buffers[name] = _ordinary(buffers.get(name, empty))
        self.status, self.is_averaged = Status(), False
        self.aside: Padded | None = None
        self._copy: Padded | None = None
        self._as_read = Status()
        self._tensor_read, self._version = buffers["status"], buffers["status"]._version

    @property
    def exists(self) -> bool:
        return self.status.mass > 0

    @property
    def device(self) -> torch.device:
        return self.buffers["levels"].device

    @property
    def was_written_to(self) -> bool:
        return self.buffers["status"] is not self._tensor_read or self.was_written_to_since_read

    @property
    def was_written_to_since_read(self) -> bool:
        """An exporter can ask this too, though it puts fake tensors in the buffers' place."""
        return self._tensor_read._version != self._version

    @property
    def is_sealed(self) -> bool:
        """Whether it is certain that nothing was written since `read`, even through `.data`."""
        return seals.is_sealed(self.buffers["status"])

    def tensors(self) -> list[Tensor]:
        return [self.buffers[name] for name in BUFFERS]

    def padded(self) -> Padded:
        buffers = self.buffers
        return self.aside or (buffers["levels"], buffers["scale"], buffers["absmax"])

    def fit(self) -> Fit:
        levels, scale, absmax = self.padded()
        return Fit(levels[..., : int(self.status.level_count)], scale, absmax, self.status.stretch)

    def read(self) -> bool:
        """Looks at the buffers again. Returns whether someone else has changed the fit."""
        buffers = self.buffers
        was_cast = buffers["status"].dtype is not torch.float32
        if was_cast:  # Through `.data`, as FSDP and PEFT do.
            with statistics_mode():
                buffers.update({name: buffers[name].float() for name in BUFFERS})
        found = Status(*buffers["status"].tolist())
        seals.seal(buffers["status"])
        self._tensor_read, self._version = buffers["status"], buffers["status"]._version
        if found == self._as_read and not was_cast:
            return False
        self.is_averaged, self._as_read = found.is_averaged or (was_cast and found.mass > 0), found
        self.release()
        return True

    def release(self) -> None:
        """Goes back to the buffers' own fit."""
        self.status = self._as_read.without_averaging() if self.is_averaged else self._as_read
        self.aside = self._copy = None
        self.changes += 1

    def snapshot(self) -> Snapshot:
        """The fit in use, where no refit will overwrite it."""
        if self.aside is None and (self._copy is None or self._copy[0].device != self.device):
            levels, scale, absmax = (tensor.clone() for tensor in self.padded())
            self._copy = levels, scale, absmax
        return self.aside or self._copy or self.padded(), self.status

    @contextlib.contextmanager
    def as_of(self, snapshot: Snapshot | None) -> Iterator[None]:
        now = self.aside, self.status
        self.aside, self.status = snapshot or now
        try:
            yield
        finally:
            self.aside, self.status = now

    def write(self, fit: Fit, **status: float) -> None:
        """Replaces the fit, and those members of the status. An interrupt leaves old or new."""
        self.replace(self.contents(fit, **status))

    def contents(self, fit: Fit, **status: float) -> list[Tensor]:
        """What `write` puts into the `BUFFERS`."""
        levels, scale, absmax = self._padded(fit)
        checksum = 0
        for tensor in (levels, scale, absmax):
            head = tensor.detach().flatten()[:_STAMPS]
            checksum = zlib.crc32(head.cpu().numpy().tobytes(), checksum)
        a, b = checksum % _STAMPS, checksum // _STAMPS % _STAMPS
        stamps = {"stamp": a, "square": a * a, "second_stamp": b, "second_square": b * b}
        described = self._describe(fit)._replace(**stamps, **status)
        return [levels, scale, absmax, torch.tensor(described, dtype=torch.float32, device="cpu")]

    def mark(self, **status: float) -> None:
        """Changes members of the status, if they differ."""
        if (wanted := self.status._replace(**status)) == self.status:
            return
        if self.aside is None and self.exists:
            self.write(self.fit(), **status)
        else:
            self.status = wanted

    def replace(self, tensors: list[Tensor]) -> None:
        """Takes the contents of all `BUFFERS`. They change shape only if they must."""
        found, buffers = Status(*tensors[-1].tolist()), self.buffers
        with statistics_mode():
            for name, tensor in zip(BUFFERS, tensors, strict=True):
                if (buffers[name].shape, buffers[name].dtype) != (tensor.shape, tensor.dtype):
                    buffers[name] = buffers[name].new_zeros(tensor.shape, dtype=tensor.dtype)
            self._version = -1
            torch._foreach_copy_(self.tensors(), tensors)
        self.is_averaged, self._as_read = found.is_averaged, found
        self._tensor_read, self._version = buffers["status"], buffers["status"]._version
        self.release()

    def hold(self, fit: Fit) -> None:
        """Uses `fit` until the buffers change, and leaves them as they are."""
        with statistics_mode():
            levels, scale, absmax = (t.to(self.device).contiguous() for t in self._padded(fit))
        self.status, self.aside = self._describe(fit), (levels, scale, absmax)
        self.changes += 1

    def mean(self) -> Fit:
        """Averaged buffers as a fit: sorted levels, and scales of the size that the fits had."""
        mass, found = self._as_read.mass, self._as_read
        levels, scale, absmax = (self.buffers[name] / mass for name in BUFFERS[:3])
        tables = [np.unique(table) for table in np.atleast_2d(levels.cpu().numpy())]
        stacked = stack_tables(tables).reshape(*levels.shape[:-1], -1)
        shrinkage = abs(found.stretch) / found.stretch_size if found.stretch else 1
        return Fit(torch.from_numpy(stacked), scale / shrinkage, absmax, self.status.stretch)

    def reshape(self, tables: Shape, scale: Shape) -> None:
        """Gives the buffers their final shapes, if there is no fit yet."""
        shapes = self._shapes(tables, scale)
        if not self.exists and shapes != tuple(tensor.shape for tensor in self.tensors()):
            pairs = zip(self.tensors(), shapes, strict=True)
            self.replace([torch.zeros(shape, dtype=t.dtype, device="cpu") for t, shape in pairs])

    def expect_dtype(self, dtype: torch.dtype) -> None:
        """Gives the scales the dtype that their first fit will have, for values of this one."""
        if not self.exists:
            with statistics_mode():
                for name in ("scale", "absmax"):
                    self.buffers[name] = self.buffers[name].to(compute_dtype(dtype))

    def move(self, device: torch.device) -> None:
        with statistics_mode():
            for name in BUFFERS:
                self.buffers[name] = _ordinary(self.buffers[name].to(device))
            if self.aside is not None:
                levels, scale, absmax = (tensor.to(device) for tensor in self.aside)
                self.aside = levels, scale, absmax

    def _shapes(self, tables: Shape, scale: Shape) -> tuple[Shape, ...]:
        return (*tables, self.capacity), scale, scale, (len(Status()),)

    def _describe(self, fit: Fit) -> Status:
        sizes = {"stretch": fit.stretch, "stretch_size": abs(fit.stretch)}
        return self.status._replace(mass=1, level_count=fit.levels.shape[-1], **sizes)

    def _padded(self, fit: Fit) -> Padded:
        scale = fit.levels.new_zeros(()) if fit.scale is None else fit.scale
        absmax = torch.zeros_like(scale) if fit.absmax is None else fit.absmax.to(scale)
        return padded(fit.levels, self.capacity), scale, absmax


def _ordinary(tensor: Tensor) -> Tensor:
    """A copy that was made under inference_mode could neither be written to nor tell of writes."""
    return tensor.clone() if tensor.is_inference() else tensor


def narrowness(dtype: torch.dtype) -> int:
    return NARROW_DTYPES.index(dtype) if dtype.itemsize == 2 else 0


def padded(levels: Tensor, capacity: int) -> Tensor:
    """`levels`, with the last repeated."""
    last = levels[..., -1:].expand(*levels.shape[:-1], capacity - levels.shape[-1])
    return torch.cat([levels, last], -1)

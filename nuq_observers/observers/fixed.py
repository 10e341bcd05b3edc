"""Observers that stretch a fixed table over the data."""

import functools
import json
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from nuq_observers import levels as tables
from nuq_observers._support import checks
from nuq_observers.formats import FORMATS, code_bits, format_named
from nuq_observers.observers.base import NonUniformObserverBase
from nuq_observers.observers.placement import Request


class FixedTable(NonUniformObserverBase):
    """What the observers of a fixed table share: an activation's is shifted where that helps."""

    _shifts = False  # As in the pickles and the state of releases 0.1 and 0.2.

    def _may_shift(self) -> bool:
        spec = self._quantizer.spec
        is_left_open = spec.offset is None and spec.signed is None
        return self._shifts and is_left_open and spec.is_whole and not spec.is_weight

    def _stretch(
        self, request: Request, table: np.ndarray, unsigned: Callable[[], Tensor] | None = None
    ) -> Tensor:
        return request.stretch(table, unsigned, self._may_shift())

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._may_shift():
            # It keeps its length, which torch.distributed.checkpoint holds older files to.
            header = destination[prefix + "header"]
            text = json.dumps(_header(header) | {"shifts": True}, separators=(",", ":"))
            destination[prefix + "header"] = header.new_tensor([*text.ljust(len(header)).encode()])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        if (header := state_dict.get(prefix + "header")) is not None:
            self._shifts = "shifts" in _header(header)


def _header(tensor: Tensor) -> dict[str, Any]:
    return json.loads(bytes(map(round, tensor.tolist())))


class FixedLevelsObserver(FixedTable):
    """Keeps a given table of levels, and fits only its scales.

    Args:
        levels: 2 to 256 sorted, distinct values, such as ``nuq.levels.nf4()``. Or the name of a
            format, such as "mxfp4" or "q4_k", which also sets `group_size` and `scale_dtype`.
        bits: if given, it must be enough for the table. Codes get the least width that is.
        **options: those of `NonUniformObserverBase`.
    """

    def __init__(self, levels: Tensor | str, *, bits: int | None = None, **options: Any) -> None:
        name = levels if isinstance(levels, str) else None
        if name is not None:
            levels, options = format_named(name).codebook.table(), _options_of(name, options)
        table = checks.table(levels).detach().cpu().numpy().copy()
        if table.ndim != 1:
            raise ValueError(f"levels must be one table, of the shape (K,), got {table.shape}")
        needed = code_bits(len(table))
        if bits is not None and checks.bits(bits) < needed:
            raise ValueError(f"{len(table)} levels need bits of at least {needed}, got {bits}")
        self._table = table
        super().__init__(needed, **options)
        self._shifts = name is None
        if name is not None and not FORMATS[name].is_native:  # No option can say these.
            self._options["format"] = name
            self._start(self._quantizer.role)

    def place_levels(self, values: Tensor, weights: Tensor) -> Tensor:
        return self._stretch(Request.of(self._quantizer.spec, values, weights), self._table.copy())

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "levels": self._table.tolist()}

    def extra_repr(self) -> str:
        return super().extra_repr().partition(", levels=")[0]

    @functools.cached_property
    def _gains_from_sign(self) -> bool:  # type: ignore[override]
        table = self._table
        return bool(table[0] < 0 < table[-1]) and not np.array_equal(table, -table[::-1])


def _options_of(name: str, given: dict[str, Any]) -> dict[str, Any]:
    format = FORMATS[name]
    own = {**format.granularity._asdict(), "scale_dtype": format.scales.dtype}
    if given.get("scale_dtype") is None:
        given = given | {"scale_dtype": format.scales.dtype}
    fixed = own | {"per_channel_levels": False, "rounding": "nearest", "level_bits": None}
    for key in (key for key in fixed if given.get(key, fixed[key]) != fixed[key]):
        format.require_native(f"{key}={given[key]!r}")
    return own | given


class ExponentialObserver(FixedTable):
    """Levels that are powers of `base`. The default is power-of-two quantization.

    Args:
        bits: the width of a code, from 1 to 8, including the sign.
        base: the ratio of each level to the next larger one, between 0 and 1.
        zero: whether a signed table includes zero. None includes it if at least 1% of the data is
            exactly zero.
        **options: those of `NonUniformObserverBase`.
    """

    def __init__(
        self, bits: int = 4, base: float = 0.5, *, zero: bool | None = None, **options: Any
    ) -> None:
        super().__init__(bits, **options)
        checks.one_of("zero", zero, (None, True, False))
        tables.exponential(self.bits, base, self._options["signed"] is not False, bool(zero))
        self.base, self.zero = float(base), zero
        self._shifts = zero is None

    def place_levels(self, values: Tensor, weights: Tensor) -> Tensor:
        request = Request.of(self._quantizer.spec, values, weights)
        zero = request.has_many_zeros and self.bits > 1 if self.zero is None else self.zero
        table = tables.exponential(self.bits, self.base, request.signed, zero)
        return self._stretch(
            request, table.numpy(), lambda: tables.exponential(self.bits, self.base, signed=False)
        )

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "base": self.base, "zero": self.zero}

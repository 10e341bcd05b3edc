"""torch's optimizers, with weights in block floating point."""

from typing import Any, ClassVar

import torch

from nuq_observers.bfp.rounded import RoundedOptimizer


class _OverTorch(RoundedOptimizer):
    _base: ClassVar[Any]

    def __init__(
        self,
        params: Any,
        *args: Any,
        mant_bits: int | None = None,
        weight_mant_bits: int | None = 23,
        tile: int = 0,
        rounding: str = "stochastic",
        num_format: str = "bfp",
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            self._base(params, *args, **kwargs),
            mant_bits,
            weight_mant_bits=weight_mant_bits,
            tile=tile,
            rounding=rounding,
            num_format=num_format,
            seed=seed,
        )


class BFPSGD(_OverTorch):
    """torch.optim.SGD's arguments, and `RoundedOptimizer`'s for block floating point."""

    _base = torch.optim.SGD


class BFPAdam(_OverTorch):
    """torch.optim.Adam's arguments, and `RoundedOptimizer`'s for block floating point."""

    _base = torch.optim.Adam


class BFPASGD(_OverTorch):
    """torch.optim.ASGD's arguments, and `RoundedOptimizer`'s for block floating point."""

    _base = torch.optim.ASGD

"""The names of PyTorch's torch.ao.quantization.experimental, for scripts written against it.

The manual lists where the results differ. New code is better served by the rest of the package.
"""

from typing import Any

import torch

from nuq_observers._support import pickling
from nuq_observers.adapters.experimental import (
    APoTFakeQuantize,
    APoTQuantizer,
    LinearAPoT,
    TensorAPoT,
    apot_to_float,
    dequantize_APoT,
    fake_quantize_function,
    float_to_apot,
    quant_dequant_APoT,
    quant_dequant_util,
    quantize_APoT,
)
from nuq_observers.model.config import qconfig
from nuq_observers.observers.apot import APoTObserver

_QCONFIGS = [
    f"{kind}_qconfig_{bits}bit" for kind in ("uniform", "apot_weight", "apot") for bits in (4, 8)
]
__all__ = [
    "APoTFakeQuantize",
    "APoTObserver",
    "APoTQuantizer",
    "LinearAPoT",
    "TensorAPoT",
    "apot_to_float",
    "dequantize_APoT",
    "fake_quantize_function",
    "float_to_apot",
    "quant_dequant_APoT",
    "quant_dequant_util",
    "quantize_APoT",
    *_QCONFIGS,
]
pickling.publish(__name__, APoTFakeQuantize, APoTQuantizer, LinearAPoT, TensorAPoT)


def __getattr__(name: str) -> Any:
    """The ready QConfigs, which are built on use, as their uniform halves need torch.ao."""
    if name not in _QCONFIGS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import torch.ao.quantization as ao

    bits = int(name[-4])
    uniform = ao.FakeQuantize.with_args(observer=ao.MinMaxObserver)
    activation = uniform.with_args(quant_min=0, quant_max=2**bits - 1)
    half, symmetric = 2 ** (bits - 1), {"dtype": torch.qint8, "qscheme": torch.per_tensor_symmetric}
    weight = uniform.with_args(quant_min=-half, quant_max=half - 1, **symmetric)
    apot = APoTFakeQuantize.with_args(b=bits, k=2)
    if name.startswith("uniform"):
        return qconfig(weight, activation)
    return qconfig(apot, activation if name.startswith("apot_weight") else apot)

"""The only import of the deprecated torch.ao.quantization, with stand-ins for when it is gone."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

__all__ = ["FakeQuantizeBase", "ObserverBase", "PlaceholderObserver", "QConfig", "QConfigMapping"]

try:
    from torch.ao.quantization import (
        FakeQuantizeBase,
        ObserverBase,
        PlaceholderObserver,
        QConfig,
        QConfigMapping,
    )
except ImportError:
    if not TYPE_CHECKING:

        class ObserverBase(nn.Module):
            def __init__(self, dtype: Any) -> None:
                super().__init__()
                self.dtype = dtype

        class PlaceholderObserver(ObserverBase):
            def forward(self, x: Any) -> Any:
                return x

        class FakeQuantizeBase(nn.Module):
            def __init__(self) -> None:
                super().__init__()
                for flag in ("fake_quant_enabled", "observer_enabled"):
                    self.register_buffer(flag, torch.ones(1, dtype=torch.uint8))

        class QConfig(NamedTuple):
            activation: Any
            weight: Any

        class QConfigMapping:
            def __init__(self) -> None:
                self.global_qconfig = None
                self.module_name_qconfigs, self.module_name_regex_qconfigs = {}, {}
                self.object_type_qconfigs, self.module_name_object_type_order_qconfigs = {}, {}

            def set_module_name(self, name: str, qconfig: Any) -> "QConfigMapping":
                self.module_name_qconfigs[name] = qconfig
                return self


# The dtypes by which the stock flows recognise the two kinds of observer.
WEIGHT_TAG = getattr(torch, "qint8", torch.int8)
ACTIVATION_TAG = getattr(torch, "quint8", torch.uint8)

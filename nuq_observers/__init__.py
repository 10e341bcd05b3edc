"""Non-uniform quantization for PyTorch."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from nuq_observers import _wiring, levels, nn
from nuq_observers._kernels.loader import backend
from nuq_observers._ranks import merge_across
from nuq_observers.fit.tensor import fit_levels
from nuq_observers.flows.calibration import quantize_model
from nuq_observers.flows.checkpoint import save
from nuq_observers.flows.config import qconfig
from nuq_observers.flows.conversion import convert
from nuq_observers.flows.dequantization import dequantize
from nuq_observers.flows.distillation import distill
from nuq_observers.flows.folding import fold_batch_norm
from nuq_observers.flows.loading import load
from nuq_observers.flows.mixed import allocate_bits
from nuq_observers.flows.onnx_export import export_onnx
from nuq_observers.flows.preparation import prepare, prepare_qat
from nuq_observers.flows.recalibration import recalibrate
from nuq_observers.flows.stock import backend_config, module_mappings, qat_module_mappings
from nuq_observers.observers.apot import APoTObserver
from nuq_observers.observers.base import NonUniformObserverBase
from nuq_observers.observers.fitted import (
    ALQObserver,
    AMQObserver,
    OptimalObserver,
    QuantileObserver,
)
from nuq_observers.observers.fixed import ExponentialObserver, FixedLevelsObserver
from nuq_observers.ops import fake_quantize
from nuq_observers.packed import PackedTensor, quantize
from nuq_observers.qat import FakeQuantize
from nuq_observers.reporting import report

if TYPE_CHECKING:
    from nuq_observers import bfp as bfp
    from nuq_observers import compat as compat
    from nuq_observers import compress as compress
    from nuq_observers import gguf as gguf
    from nuq_observers import hf as hf
    from nuq_observers import integer as integer
    from nuq_observers import plot as plot
    from nuq_observers import pt2e as pt2e

__version__ = "0.2.0"
__all__ = [
    "ALQObserver",
    "AMQObserver",
    "APoTObserver",
    "ExponentialObserver",
    "FakeQuantize",
    "FixedLevelsObserver",
    "NonUniformObserverBase",
    "OptimalObserver",
    "PackedTensor",
    "QuantileObserver",
    "allocate_bits",
    "backend",
    "backend_config",
    "convert",
    "dequantize",
    "distill",
    "export_onnx",
    "fake_quantize",
    "fit_levels",
    "fold_batch_norm",
    "levels",
    "load",
    "merge_across",
    "module_mappings",
    "nn",
    "prepare",
    "prepare_qat",
    "qat_module_mappings",
    "qconfig",
    "quantize",
    "quantize_model",
    "recalibrate",
    "report",
    "save",
]

_LOADED_ON_USE = ("bfp", "compat", "compress", "gguf", "hf", "integer", "plot", "pt2e")
_wiring.connect()


def __getattr__(name: str) -> ModuleType:
    if name in _LOADED_ON_USE:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""Non-uniform quantization for PyTorch."""

import importlib
import inspect
from typing import TYPE_CHECKING, Any

from nuq_observers import levels, nn
from nuq_observers._kernels.loader import backend
from nuq_observers._support import pickling
from nuq_observers._support.ranks import merge_across
from nuq_observers.adapters import binding as binding  # Notices torch.ao's QAT, and DDP.
from nuq_observers.adapters.dispatch import convert, load
from nuq_observers.adapters.stock import backend_config, module_mappings, qat_module_mappings
from nuq_observers.calibrate.allocation import allocate_bits
from nuq_observers.calibrate.distillation import distill
from nuq_observers.calibrate.pipeline import quantize_model
from nuq_observers.calibrate.recalibration import recalibrate
from nuq_observers.calibrate.reporting import report
from nuq_observers.fit.tensor import fit_levels
from nuq_observers.model.config import qconfig
from nuq_observers.model.dequantization import dequantize
from nuq_observers.model.folding import fold_batch_norm
from nuq_observers.model.preparation import prepare, prepare_qat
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
from nuq_observers.storage import pickles as pickles  # Lets older pickles load.
from nuq_observers.storage.checkpoint import save
from nuq_observers.targets.coreml import export_coreml
from nuq_observers.targets.onnx.export import export_onnx

if TYPE_CHECKING:
    from nuq_observers import bfp as bfp
    from nuq_observers import compat as compat
    from nuq_observers import compress as compress
    from nuq_observers import gguf as gguf
    from nuq_observers import hf as hf
    from nuq_observers import integer as integer
    from nuq_observers import plot as plot
    from nuq_observers import pt2e as pt2e

__version__ = "0.3.0"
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
    "export_coreml",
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
pickling.publish(__name__, *filter(inspect.isclass, map(globals().get, __all__)))


def __getattr__(name: str) -> Any:
    if name in _LOADED_ON_USE:
        return importlib.import_module(f"{__name__}.{name}")
    return pickling.find(__name__, name)

"""Block floating point and microscaling: formats, layers and optimizers for training."""

from nuq_observers._support import pickling
from nuq_observers.bfp.formats import PRESETS, preset, quantize
from nuq_observers.bfp.layers import BFPConv2d, BFPLinear
from nuq_observers.bfp.models import apply
from nuq_observers.bfp.optimizers import BFPASGD, BFPSGD, BFPAdam
from nuq_observers.bfp.rounded import RoundedOptimizer

__all__ = [
    "BFPASGD",
    "BFPSGD",
    "PRESETS",
    "BFPAdam",
    "BFPConv2d",
    "BFPLinear",
    "RoundedOptimizer",
    "apply",
    "preset",
    "quantize",
]


__getattr__ = pickling.finder(__name__)
pickling.publish(__name__, BFPConv2d, BFPLinear)

"""The modules that a converted model is made of."""

from nuq_observers.nn.activation import ActivationQuantizer
from nuq_observers.nn.packed import PackedLayer

__all__ = ["ActivationQuantizer", "PackedLayer"]

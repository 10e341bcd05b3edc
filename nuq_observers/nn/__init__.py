"""The modules that a converted model is made of."""

from nuq_observers._support import pickling
from nuq_observers.nn.activation import ActivationQuantizer
from nuq_observers.nn.packed import PackedLayer

__all__ = ["ActivationQuantizer", "PackedLayer"]


pickling.publish(__name__, ActivationQuantizer)

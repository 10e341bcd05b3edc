"""Adapters for torchao: its flows on exported graphs, and its `quantize_`."""

from nuq_observers._support import extras, pickling

with extras.required("torchao"):
    from nuq_observers.adapters.pt2e import NonUniformQuantizer, NonUniformWeightConfig

__all__ = ["NonUniformQuantizer", "NonUniformWeightConfig"]
__getattr__ = pickling.finder(__name__)
pickling.publish(__name__, NonUniformQuantizer, NonUniformWeightConfig)

"""The kinds of layer whose weights can be quantized. Each file registers its own."""

from nuq_observers.nn.kinds import (
    attention,
    convolution,
    embedding,
    experts,
    graph,
    linear,
    recurrent,
)
from nuq_observers.nn.kinds.base import Kind, kind_of, never_called, weight_names, weight_view

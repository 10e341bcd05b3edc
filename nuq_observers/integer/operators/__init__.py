"""The operators of an integer model. Each takes codes and gives codes, with no floating point.

A `shape` is that of one sample's output. `check` must pass before anything else is called: it also
proves that what a file holds cannot make an exporter's code read or write out of bounds.
"""

from nuq_observers.integer.operators.accumulators import (
    Accumulator,
    AveragePool,
    Multiply,
    Softmax,
    Sum,
)
from nuq_observers.integer.operators.base import Codes, Graph, Operator, Shape
from nuq_observers.integer.operators.moves import Lookup, MaxPool, Permute, Reshape, Select
from nuq_observers.integer.operators.product import Product
from nuq_observers.integer.operators.requantizer import Requantizer
from nuq_observers.integer.operators.windows import Window

OPERATORS = {
    cls.__name__: cls
    for cls in (
        *(Reshape, Permute, Select, MaxPool, Lookup),
        *(Sum, Multiply, AveragePool, Softmax, Product),
    )
}
__all__ = [
    "OPERATORS",
    "Accumulator",
    "AveragePool",
    "Codes",
    "Graph",
    "Lookup",
    "MaxPool",
    "Multiply",
    "Operator",
    "Permute",
    "Product",
    "Requantizer",
    "Reshape",
    "Select",
    "Shape",
    "Softmax",
    "Sum",
    "Window",
]

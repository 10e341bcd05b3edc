"""The modules of a prepared model, one for each kind of operator."""

from nuq_observers.integer.stages.base import Accumulating, Source, Stage
from nuq_observers.integer.stages.calls import Call
from nuq_observers.integer.stages.functions import Function
from nuq_observers.integer.stages.moves import Move
from nuq_observers.integer.stages.product import Product
from nuq_observers.integer.stages.sums import AveragePool, Multiply, PRelu, Softmax, Sum

STAGES: tuple[type, ...] = Move, Function, Sum, PRelu, Multiply, AveragePool, Softmax, Product
__all__ = [
    "STAGES",
    "Accumulating",
    "AveragePool",
    "Call",
    "Function",
    "Move",
    "Multiply",
    "PRelu",
    "Product",
    "Softmax",
    "Source",
    "Stage",
    "Sum",
]

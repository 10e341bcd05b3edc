"""All-integer models for hardware, which give exactly the codes of the model that was trained."""

from nuq_observers.integer.flow import convert, prepare, prepare_qat
from nuq_observers.integer.model import IntegerModel
from nuq_observers.integer.simulation import PreparedModel

__all__ = ["IntegerModel", "PreparedModel", "convert", "prepare", "prepare_qat"]

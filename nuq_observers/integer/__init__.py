"""All-integer models for hardware, which give exactly the codes of the model that was trained."""

from nuq_observers._support import pickling
from nuq_observers.integer import operators, simulation, stages, wide
from nuq_observers.integer.flow import convert, prepare, prepare_qat
from nuq_observers.integer.model import IntegerModel
from nuq_observers.integer.simulation import PreparedModel

__all__ = ["IntegerModel", "PreparedModel", "convert", "prepare", "prepare_qat"]


__getattr__ = pickling.finder(__name__)
pickling.publish(__name__, IntegerModel, PreparedModel)
for _cls in (*stages.STAGES, stages.Call, stages.Source, simulation.Calibration, wide.WideObserver):
    pickling.pickled(_cls, __name__)
for _cls in (*operators.OPERATORS.values(), operators.Window):  # Stages hold these.
    pickling.pickled(_cls, __name__, f"Chip{_cls.__name__}")

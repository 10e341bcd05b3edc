"""Finds what there is to draw in the models of `nuq.integer`."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from nuq_observers.integer import operators, stages
from nuq_observers.integer.model import IntegerModel, graph_of
from nuq_observers.integer.operators.base import walk
from nuq_observers.integer.simulation import PreparedModel, input_quantizers
from nuq_observers.model import weights
from nuq_observers.model.batches import each_batch
from nuq_observers.observers.statistics import NoDataError
from nuq_observers.plot import models, pictures
from nuq_observers.plot.models import Panel
from nuq_observers.plot.pictures import Picture


class Converted:
    """The input and the weight of each product. Its tables hold integers, and no real values."""

    def __init__(self, model: IntegerModel) -> None:
        self._model, self._operators = model, graph_of(model).operators
        products = (op for op in self._operators if isinstance(op, operators.Product))
        sides = "input", "weight"
        self.panels = [Panel(op.name, side, op.name, op) for op in products for side in sides]

    def pictures(self, panels: Sequence[Panel], batches: Iterable[Any] | None) -> list[Any]:
        counts: dict[Any, Any] = {}

        def run(op: operators.Operator, codes: list[Tensor]) -> Tensor:
            if isinstance(op, operators.Product):
                counts[op] = counts.get(op, 0) + _counts(codes[0], op.tables[0])
            return op.run(*codes)

        for _, batch in () if batches is None else each_batch(batches):
            codes = self._model.encode(*(batch if isinstance(batch, tuple | list) else [batch]))
            parts = (own.split(1) for own in (codes if isinstance(codes, tuple) else [codes]))
            for sample in zip(*parts, strict=True):  # A convolution unfolds its input.
                walk(self._operators, sample, [], run)

        def picture(op: Any, side: str) -> Picture:
            table, used = op.tables[0], counts.get(op)
            if side == "weight":
                table, used = op.weight_table, _counts(op.weight_codes(), op.weight_table)
            return Picture(table.double().numpy()[None], None, "", "integer level", used)

        return [picture(panel.module, panel.side) for panel in panels]


class Prepared:
    """The model's inputs, and the weight and the output of each stage."""

    def __init__(self, model: PreparedModel) -> None:
        model = models.own_copy(model)
        self.panels = [
            Panel(f"input_{number}" if number > 1 else "input", "input", "", quantizer)
            for number, quantizer in enumerate(input_quantizers(model), 1)
        ]
        for stage in model.stages:
            if isinstance(stage, stages.Product):
                self.panels.append(Panel(stage.name, "weight", stage.name, stage))
            if stage.quantizer is not None:
                self.panels.append(Panel(stage.name, "output", stage.name, stage.quantizer))

    def pictures(self, panels: Sequence[Panel], batches: Iterable[Any] | None) -> list[Any]:
        if batches is not None:
            raise ValueError(models.HAS_HISTOGRAMS)
        with models.alone_and_quiet():
            return [
                _of_weight(panel.module)
                if panel.side == "weight"
                else models.of_quantizer(panel.module)
                for panel in panels
            ]


def _of_weight(stage: Any) -> Picture | None:
    try:
        shipped = stage.shipped()
    except NoDataError:  # It is fitted when the calibration ends.
        return None
    return pictures.of_packed(weights.rounded(*shipped))


def _counts(codes: Tensor, table: Tensor) -> np.ndarray:
    return codes.flatten().bincount(minlength=len(table)).numpy()

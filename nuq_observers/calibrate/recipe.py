"""What a run does to reach a format. It is decided here, once, for every way of asking."""

import dataclasses
from collections.abc import Mapping

from torch import Tensor, nn

from nuq_observers._support import checks
from nuq_observers.calibrate import curvature
from nuq_observers.nn import history
from nuq_observers.nn.history import CALIBRATION, COLUMN_SCALES, GPTQ, OUTPUT_AWARE, ROTATION, STEPS
from nuq_observers.nn.kinds import kind_of
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.observers.placement import is_pruned

NAMES = None, "best"
KEYWORDS = {ROTATION: "rotate", COLUMN_SCALES: "column_scales", OUTPUT_AWARE: "output_aware"}
_NO_DATA, _NO_GPTQ = "it needs calibration batches", "it needs error_feedback=True"
_UNCOVERED = "it does not cover this kind of layer"
_SHARED = "it does not cover a layer that shares the weight"


def can_be_calibrated(layer: nn.Module) -> bool:
    kind = kind_of(layer)
    return kind.has_input_rows or kind.is_stack or kind.hides_products or kind.looks_up


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The steps that run, wherever a layer allows them.

    Attributes:
        required: those that the caller asked for by name.
        left_out: the reason for each step that does not run.
        reconstructs: whether a model with quantized activations is then trained block by block.
    """

    required: tuple[str, ...]
    left_out: Mapping[str, str]
    reconstructs: bool = False

    @classmethod
    def resolve(
        cls,
        name: str | None = None,
        *,
        has_data: bool,
        barred: Mapping[str, str] | None = None,
        error_feedback: bool = True,
        prefers_columns: bool = False,
        **keywords: bool,
    ) -> "Recipe":
        """From the keywords of `quantize_model`, and from what the target allows.

        Args:
            barred: why the target cannot hold the result of a step.
            prefers_columns: turns on column scales, without insisting that some layer has them.
        """
        checks.one_of("recipe", name, NAMES)
        required = tuple(
            s for s, key in KEYWORDS.items() if checks.flag(key, keywords.get(key, False))
        )
        asked = required + (COLUMN_SCALES,) * prefers_columns
        # Each obstacle, and the steps that it stops. The last one that holds gives the reason.
        obstacles = (
            (not error_feedback, [GPTQ, OUTPUT_AWARE, ROTATION], _NO_GPTQ),
            (not has_data, [CALIBRATION, GPTQ, OUTPUT_AWARE, ROTATION], _NO_DATA),
            *((True, [step], reason) for step, reason in (barred or {}).items()),
            (name is None, [step for step in KEYWORDS if step not in asked], "not asked for"),
        )
        reasons = {step: why for holds, steps, why in obstacles if holds for step in steps}
        for step in (step for step in required if step in reasons):
            raise ValueError(f"{KEYWORDS[step]}=True is not possible here: {reasons[step]}")
        left_out = {step: reasons[step] for step in STEPS if step in reasons}
        return cls(required, left_out, name == "best")

    @property
    def steps(self) -> list[str]:
        return [step for step in STEPS if step not in self.left_out]

    def rotates(self, weight: Tensor) -> bool:
        """A pruned weight keeps its zeros."""
        return ROTATION not in self.left_out and not is_pruned(weight)

    def without(self, step: str, reason: str) -> "Recipe":
        """For an obstacle that shows only during the work."""
        return dataclasses.replace(self, left_out={**self.left_out, step: reason})

    def explain(
        self, layer: nn.Module, weight: PackedWeight, is_ours: bool, no_gptq: str, is_table: bool
    ) -> None:
        """Tells the weight's history why each step that it lacks was left out.

        Args:
            is_table: whether an embedding has this weight.
        """
        kind, is_odd = kind_of(layer), weight.view.matrix_shape[1] % 2
        # From the least telling reason to the most.
        reasons = {CALIBRATION: history.UNMEASURED, GPTQ: no_gptq or history.UNMEASURED}
        reasons[OUTPUT_AWARE] = "no gradient reached it"
        reasons[COLUMN_SCALES] = _SHARED
        reasons[ROTATION] = "its width is odd" if is_odd else "it would lose its pruned zeros"
        if kind.is_stack:
            reasons[OUTPUT_AWARE] = "only the experts' last product has a gradient that they share"
        if is_table:
            reasons |= dict.fromkeys((OUTPUT_AWARE, ROTATION), _SHARED)
        if GPTQ not in weight.history.steps:
            reasons |= dict.fromkeys((OUTPUT_AWARE, ROTATION), "it needs GPTQ")
        if not is_ours:
            reasons = dict.fromkeys(STEPS, "it has one of torch's observers")
        if not kind.is_dense:
            uncovered = [ROTATION] if kind.is_stack else [COLUMN_SCALES, ROTATION]
            reasons |= dict.fromkeys(uncovered, _UNCOVERED)
        if not curvature.covers(layer):
            reasons[OUTPUT_AWARE] = _UNCOVERED
        if not can_be_calibrated(layer):
            reasons = dict.fromkeys(STEPS, _UNCOVERED)
        weight.history = weight.history.explained({**reasons, **self.left_out})

    def __str__(self) -> str:
        left_out = (f"Left out: {step} ({reason})." for step, reason in self.left_out.items())
        return "\n".join([f"Recipe: {', '.join(self.steps) or 'nearest rounding'}.", *left_out])

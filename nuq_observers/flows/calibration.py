"""Post-training quantization in one call."""

import itertools
import warnings
from collections.abc import Iterable
from typing import Any

from torch import nn
from tqdm import tqdm

from nuq_observers import _checks
from nuq_observers.flows import config, feedback
from nuq_observers.flows.batches import each_batch, run_batch
from nuq_observers.flows.conversion import plan_activations, plan_conversion
from nuq_observers.flows.preparation import prepare, require_float_model
from nuq_observers.flows.replicas import Model, copy_sharing
from nuq_observers.nn.packed import PackedWeight
from nuq_observers.observers.recorder import statistics_mode


def quantize_model(
    model: Model,
    qconfig: Any,
    calibration: Iterable[Any] | None = None,
    *,
    skip: Iterable[str] = (),
    error_feedback: bool = True,
    inplace: bool = False,
    memory_budget: int = 2**31,
    progress: bool = True,
) -> Model:
    """Prepares, calibrates in `eval()` and converts. On an error the model is unchanged.

    Args:
        calibration: batches, each a tensor, a tuple of arguments or a dict of keywords. Weights can
            do without, but come out far better with them.
        error_feedback: with batches, whether Linear and convolution layers make up for each
            rounding error with their other weights, and for the errors of the layers before them.
        memory_budget: the bytes that error feedback may hold, for one layer's Hessian and the
            activations of the batches. Batches beyond it are left out of that step, with a warning.
        progress: whether to show progress bars.
    """
    require_float_model(model)
    _checks.integer("memory_budget", memory_budget, 1)
    with statistics_mode():
        prepared = prepare(working_copy(model), qconfig, skip=skip, inplace=True)
        packed = {}
        if calibration is not None and error_feedback:
            packed = _calibrate_with_feedback(
                model, prepared, each_batch(calibration), memory_budget, progress
            )
        elif calibration is not None:
            calibrate(prepared, each_batch(calibration), progress)
        return plan_conversion(prepared, progress, packed).applied(model, inplace)


def working_copy(model: Model) -> Model:
    return copy_sharing(model, model.parameters()).eval()


def calibrate(prepared: nn.Module, batches: Iterable[tuple[int, Any]], progress: bool) -> None:
    for batch in tqdm(batches, "Calibrating", unit="batch", disable=not progress):
        run_batch(prepared, *batch)


def _calibrate_with_feedback(
    model: nn.Module, prepared: nn.Module, batches: Any, budget: int, progress: bool
) -> dict[str, PackedWeight]:
    kept = [next(batches)]
    survey = feedback.Survey(prepared, *kept[0])
    order = survey.order()
    if order:
        kept += itertools.islice(batches, survey.batches_within(budget) - 1)
    spare = list(itertools.islice(batches, 1))
    if order and spare:
        warnings.warn(
            f"error feedback uses only the first {len(kept)} batches, as no more fit in "
            f"memory_budget={budget}.",
            stacklevel=3,
        )
    if survey.reused or any(map(config.observer_of, prepared.modules())):
        calibrate(prepared, itertools.chain(kept[1:], spare, batches), progress)
    packed = {}
    if order:
        planned = plan_activations(prepared)
        activations: dict[str, nn.Module] = {
            name.rpartition(".")[0]: quantizer for name, (quantizer, _) in planned.items()
        }
        packed = feedback.quantize_in_order(
            working_copy(model), prepared, activations, order, kept, progress
        )
    feedback.warn_without_feedback(survey, packed)
    return packed

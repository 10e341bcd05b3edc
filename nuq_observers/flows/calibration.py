"""Post-training quantization in one call."""

import itertools
import operator
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from tqdm import tqdm

from nuq_observers import _checks
from nuq_observers.flows import config, feedback
from nuq_observers.flows.batches import Numbered, each_batch, run_batch
from nuq_observers.flows.conversion import plan_activations, plan_conversion
from nuq_observers.flows.preparation import prepare, require_float_model
from nuq_observers.nn.packed import PackedWeight
from nuq_observers.nn.replicas import Model, copy_sharing
from nuq_observers.observers.modes import statistics_mode


def quantize_model(
    model: Model,
    qconfig: Any,
    calibration: Iterable[Any] | None = None,
    *,
    skip: Iterable[str] = (),
    error_feedback: bool = True,
    inplace: bool = False,
    rotate: bool = False,
    memory_budget: int = 2**31,
    progress: bool = True,
) -> Model:
    """Prepares, calibrates in `eval()` and converts. On an error the model is unchanged.

    Args:
        calibration: batches, each a tensor, a tuple of arguments or a dict of keywords. Weights can
            do without, but come out far better with them.
        error_feedback: with batches, whether Linear and convolution layers make up for each
            rounding error with their other weights, and for the errors of the layers before them.
        rotate: with error feedback, whether Linear layers store a Hadamard transform of their
            weight, and apply it to their input. That is more accurate, and a little slower.
        memory_budget: the bytes that error feedback may hold, for one layer's Hessian and the
            activations of the batches. Batches beyond it are left out of that step, with a warning.
        progress: whether to show progress bars.
    """
    require_float_model(model)
    _checks.integer("memory_budget", memory_budget, 1)
    if _checks.flag("rotate", rotate) and (calibration is None or not error_feedback):
        raise ValueError("rotate=True needs calibration batches and error_feedback=True")
    with statistics_mode():
        prepared = prepare(working_copy(model), qconfig, skip=skip, inplace=True)
        packed = {}
        if calibration is not None:
            count = (
                1
                if isinstance(calibration, Tensor | Mapping)
                else operator.length_hint(calibration)
            )
            with tqdm(
                desc="Calibrating", total=count or None, unit="batch", disable=not progress
            ) as bar:
                batches = each_batch(calibration)
                survey, kept = _calibrate(
                    prepared, batches, memory_budget if error_feedback else None, bar
                )
            if survey is not None:
                packed = _feed_back(model, prepared, survey, kept, rotate, progress)
        if rotate and all(weight.rotation_width == 1 for weight in packed.values()):
            raise ValueError("rotate=True needs a Linear of even width that gets error feedback")
        return plan_conversion(prepared, progress, packed).applied(model, inplace)


def working_copy(model: Model) -> Model:
    return copy_sharing(model, model.parameters()).eval()


def _calibrate(
    prepared: nn.Module, batches: Iterator[Numbered], budget: int | None, bar: Any
) -> tuple[feedback.Survey | None, list[Numbered]]:
    """Runs the batches that observers need. With a budget, keeps those for error feedback."""
    survey, kept = None, []
    if budget is not None:
        kept = [next(batches)]
        survey = feedback.Survey(prepared, *kept[0])
        bar.update()
        if survey.order():
            kept += itertools.islice(batches, survey.batches_within(budget) - 1)
            if spare := list(itertools.islice(batches, 1)):
                warnings.warn(
                    f"error feedback uses only the first {len(kept)} batches, as no more fit in "
                    f"memory_budget={budget}.",
                    stacklevel=3,
                )
            batches = itertools.chain(kept[1:], spare, batches)
        if not survey.reused and not any(map(config.observer_of, prepared.modules())):
            bar.update(len(kept) - 1)  # Error feedback measures all that these layers need.
            return survey, kept
    for batch in batches:
        run_batch(prepared, *batch)
        bar.update()
    return survey, kept


def _feed_back(
    model: nn.Module,
    prepared: nn.Module,
    survey: feedback.Survey,
    batches: list[Numbered],
    rotate: bool,
    progress: bool,
) -> dict[str, PackedWeight]:
    packed = {}
    if order := survey.order():
        activations: dict[str, nn.Module] = {
            name.rpartition(".")[0]: quantizer
            for name, (quantizer, _) in plan_activations(prepared).items()
        }
        packed = feedback.quantize_in_order(
            working_copy(model), prepared, activations, order, batches, rotate, progress
        )
    feedback.warn_without_feedback(survey, packed)
    return packed

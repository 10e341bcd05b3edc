"""Tunes a converted model towards the outputs of a float one."""

import functools
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from nuq_observers._support import checks, ranks
from nuq_observers.calibrate import outputs, training
from nuq_observers.model.workspace import Workspace
from nuq_observers.nn import PackedLayer, forwards
from nuq_observers.nn.history import DISTILLATION
from nuq_observers.nn.packed import all_packed_weights, require_packed
from nuq_observers.nn.replicas import Model, copy_sharing, unwrapped

_PASSES, _LEAST_STEPS = 2, 64


def distill(
    quantized: Model,
    teacher: nn.Module,
    batches: Iterable[Any],
    *,
    steps: int | None = None,
    loss: str | training.Loss | None = None,
    progress: bool = True,
) -> Model:
    """Tunes a converted model towards a teacher's outputs, and returns a new one of the same size.

    It trains the scales and the fitted levels of weights and activations, the norms and biases, and
    at low widths the codes. One batch in eight is held out, up to eight batches, and the result is
    never worse on those than `quantized`. It needs 9 bytes of memory for each packed weight, or 21
    where the codes are trained.

    Args:
        quantized: a converted model. It is not changed.
        teacher: the model to imitate, usually the float original. It is not changed.
        batches: at least two, as for `quantize_model`. A step takes one batch, or from a padded
            batch the rows of one length. Inside `merge_across`, each rank passes its own.
        steps: None is two passes over the batches, and at least 64 steps.
        loss: "kl" or "mse", as for the `metric` of `allocate_bits`, or a function of the model's
            output and the teacher's.
        progress: shows a progress bar.
    """
    require_packed("quantized", quantized)
    checks.module("teacher", teacher)
    if not callable(loss):
        checks.one_of("loss", loss, outputs.METRICS)
        loss = functools.partial(outputs.distance, metric=loss)
    if steps is not None:
        checks.integer("steps", steps, 1)
    with torch.inference_mode(False), torch.no_grad():
        modules = (plain := unwrapped(quantized)).named_modules()
        forwards.require_copyable(plain, [n for n, m in modules if isinstance(m, PackedLayer)])
        result = copy_sharing(plain)
        ranks.require_replicas(training.tensors(result).values())
        space = Workspace(unwrapped(teacher))
        lessons = training.Lessons(space, list(space.batches(batches)), loss)
        if lessons.held_out is lessons.training:
            raise ValueError("distill needs at least two batches, as it holds one out")
        steps = steps or max(_PASSES * len(lessons.training), _LEAST_STEPS)
        has_improved = training.train(result, lessons, steps, progress)
    if has_improved:
        for weight in all_packed_weights(result):
            weight.history = weight.history.then(DISTILLATION)
    else:
        message = "distillation did not help on the held-out batches, so the model is as it was."
        warnings.warn(message, stacklevel=2)
    return result

"""Fits the activations of a trained model to new batches."""

import contextlib
from collections.abc import Iterable
from typing import Any

from torch import nn

from nuq_observers import qat
from nuq_observers._support import checks, ranks
from nuq_observers._support.tracing import statistics_mode
from nuq_observers.model.batches import each_batch, run_batch
from nuq_observers.observers.activations import InputQuantizer
from nuq_observers.observers.base import quantizer_of


def recalibrate(model: nn.Module, batches: Iterable[Any]) -> None:
    """Fits the levels and scales of a QAT model's activations to `batches` alone, in place.

    The batches run in `eval()`, even under `disable_observer`. An activation's learned scale and
    levels are reset to the new fit. Weights stay as they are, and so does any quantizer that no
    batch reaches. On an error the model is unchanged.

    Args:
        model: the result of `prepare_qat`.
        batches: as for `quantize_model`.
    """
    checks.module("model", model)
    quantizers = {
        module: quantizer
        for module in model.modules()
        if isinstance(module, qat.FakeQuantize)
        and isinstance(quantizer := quantizer_of(module.activation_post_process), InputQuantizer)
    }
    if not quantizers:
        raise ValueError("the model has no FakeQuantize on an activation: call nuq.prepare_qat")
    modes = {module: module.training for module in model.modules()}
    with statistics_mode(), ranks.among_replicas(model), contextlib.ExitStack() as stack:
        for quantizer in quantizers.values():
            stack.enter_context(quantizer.recalibrating())
        try:
            model.eval()
            for batch in each_batch(batches):
                run_batch(model, *batch, next(model.buffers()).device)
        finally:
            for module, training in modes.items():
                module.training = training
        fits = {module: quantizer.recalibrated_fit() for module, quantizer in quantizers.items()}
        for module, fit in fits.items():
            if fit is not None:
                quantizers[module].keep(fit)
                for parameter in module.parameters():
                    parameter.zero_()

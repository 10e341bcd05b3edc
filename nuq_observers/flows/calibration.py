"""Post-training quantization in one call."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from nuq_observers.flows.conversion import plan_conversion
from nuq_observers.flows.plan import Model, copy_sharing
from nuq_observers.flows.preparation import prepare, require_float_model


def quantize_model(
    model: Model,
    qconfig: Any,
    calibration: Iterable[Any] | None = None,
    *,
    skip: Iterable[str] = (),
    error_feedback: bool = False,
    inplace: bool = False,
    progress: bool = True,
) -> Model:
    """Prepares, calibrates in `eval()` and converts. On an error the model is unchanged.

    Args:
        calibration: batches, each a tensor, a tuple of arguments or a dict of keywords. Only
            activations need them.
        error_feedback: not available yet, and refused if set.
        progress: whether to show progress bars.
    """
    if error_feedback:
        raise NotImplementedError("error feedback is not available yet")
    require_float_model(model)
    prepared = prepare(copy_sharing(model, model.parameters()), qconfig, skip=skip, inplace=True)
    if calibration is not None:
        _calibrate(prepared.eval(), calibration, progress)
    return plan_conversion(prepared, progress).applied(model, inplace)


@torch.no_grad()
def _calibrate(prepared: nn.Module, batches: Iterable[Any], progress: bool) -> None:
    if isinstance(batches, Tensor | Mapping):
        batches = [batches]
    count = 0
    for count, batch in enumerate(
        tqdm(batches, "Calibrating", unit="batch", disable=not progress), 1
    ):
        try:
            if isinstance(batch, Mapping):
                prepared(**batch)
            else:
                prepared(*batch if isinstance(batch, tuple | list) else [batch])
        except Exception as error:
            raise ValueError(
                f"the model rejected calibration batch {count}: {error}\nA batch is a tensor, a "
                "tuple of arguments or a dict of keywords, without labels."
            ) from error
    if count == 0:
        raise ValueError("the calibration data is empty: pass batches, or None for weights alone")

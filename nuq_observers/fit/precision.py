"""Keeps TF32 and bfloat16 out of float32 products."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    """With TF32's ten bits, a Hessian may not even be positive definite.

    Torch's setting holds for the whole process, so other threads see the change too.
    """
    backends: Any = torch.backends
    settings = backends.cuda.matmul, backends.mkldnn.matmul
    before = [setting.fp32_precision for setting in settings]
    if set(before) <= {"none", "ieee"}:
        yield
        return
    # Torch has an older setting beside these, and refuses to read it if they disagree.
    try:
        older = torch.get_float32_matmul_precision()
    except RuntimeError:
        older = "highest"
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        for setting, precision in zip(settings, before, strict=True):
            setting.fp32_precision = precision

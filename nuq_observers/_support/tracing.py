"""Tells what, if anything, is watching the running code."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd import forward_ad

from nuq_observers._support import torch_c

# In torch 2.11, `is_exporting` is true under torch.compile too. Its flag is gone by torch 2.16.
_HAS_FLAG = hasattr(torch.compiler, "_is_exporting_flag")
is_tracing = torch_c.is_jit_tracing  # Whether torch.jit.trace is recording.


def is_transformed() -> bool:
    """Whether this runs under torch.func, or in forward-mode differentiation."""
    return torch_c.functorch_is_active() or forward_ad._current_level >= 0


def is_traced() -> bool:
    """Whether a compiler, an exporter or a transform follows the code, in any of their ways."""
    return torch.compiler.is_compiling() or is_tracing() or is_transformed()


def is_exporting() -> bool:
    return torch.compiler._is_exporting_flag if _HAS_FLAG else torch.compiler.is_exporting()


def is_recomputing() -> bool:
    """Whether this runs inside a backward pass, as under activation checkpointing."""
    return torch_c.current_backward_pass() != -1


def autocasts(x: torch.Tensor) -> bool:
    """Whether autocast would choose the dtype of a product with `x`."""
    device = "cpu" if x.is_cpu else x.device.type  # Making that string takes a microsecond.
    return device != "meta" and torch.is_autocast_enabled(device) and x.dtype is not torch.float64


def is_capturing(x: torch.Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def exports_to_onnx() -> bool:
    tracing = torch.compiler.is_compiling() or is_tracing()
    return tracing and torch.onnx.is_in_onnx_export()


def statistics_mode() -> contextlib.AbstractContextManager[Any]:
    """No gradients, and no inference tensors either: what is learned must serve training later."""
    return _out_of_inference() if torch.is_inference_mode_enabled() else torch.no_grad()


@contextlib.contextmanager
def _out_of_inference() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield

"""Tells what, if anything, is watching the running code."""

import torch
from torch.autograd import forward_ad


def is_transformed() -> bool:
    """Whether this runs under torch.func, or in forward-mode differentiation."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_tracing() -> bool:
    """Whether torch.jit.trace is recording."""
    return torch._C._is_tracing()


def is_exporting() -> bool:
    # In torch 2.11 the public function is also true under torch.compile.
    return torch.compiler._is_exporting_flag


def is_recomputing() -> bool:
    """Whether this runs inside a backward pass, as under activation checkpointing."""
    return torch._C._current_graph_task_id() != -1


def autocasts(x: torch.Tensor) -> bool:
    """Whether autocast would choose the dtype of a product with `x`."""
    device = "cpu" if x.is_cpu else x.device.type  # Making that string takes a microsecond.
    return device != "meta" and torch.is_autocast_enabled(device) and x.dtype is not torch.float64


def is_capturing(x: torch.Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def exports_to_onnx() -> bool:
    tracing = torch.compiler.is_compiling() or torch._C._is_tracing()
    return tracing and torch.onnx.is_in_onnx_export()

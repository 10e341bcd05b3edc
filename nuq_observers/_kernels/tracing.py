"""Tells when only operators that ONNX has may be used."""

import torch


def exports_to_onnx() -> bool:
    tracing = torch.compiler.is_compiling() or torch._C._is_tracing()
    return tracing and torch.onnx.is_in_onnx_export()

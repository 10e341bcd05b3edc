"""Reads a Core ML package through coremltools, and runs it by that library's constant folding."""

from typing import NamedTuple

import coremltools
import numpy as np
import torch
from coremltools.converters.mil import Builder
from coremltools.converters.mil.frontend.milproto.load import load
from coremltools.converters.mil.mil import Function


class Weight(NamedTuple):
    codes: torch.Tensor
    bits: int
    values: torch.Tensor


def read(path):
    model = coremltools.models.MLModel(str(path), skip_model_load=True)
    spec = model.get_spec()
    return load(spec, spec.specificationVersion, model.weights_dir).functions["main"]


def weights(program):
    """For iOS 18, coremltools scales a table before the look-up, and later ones after it."""
    found = []
    for table in program.find_ops(op_type="constexpr_lut_to_dense"):
        if table.lut.op.op_type == "const":
            scaling = table.outputs[0].child_ops[0]
            values = scaling.decompress(table.materialized_val_inference(), scaling.scale.val, None)
        else:
            values = table.decompress(
                table.indices.val, table.lut.op.materialized_val_inference(), 0
            )
        bits = table.lut.shape[-2].bit_length() - 1
        found.append(Weight(torch.tensor(table.indices.val), bits, torch.tensor(values)))
    return found


def run(program, x):
    """The first output. Each operator is built again on constants, which gives its value."""
    (given,) = program.inputs.values()
    values = {given: x.numpy().astype(np.float32 if x.is_floating_point() else np.int32)}
    with Function({}, opset_version=coremltools.target.iOS26):
        for op in program.operations:
            values.update(zip(op.outputs, _outputs(op, values), strict=True))
    return torch.tensor(values[program.outputs[0]])


def _outputs(op, values):
    if op.op_type == "const":
        return [op.outputs[0].val]
    own = {
        key: [values[v] for v in var] if isinstance(var, list | tuple) else values[var]
        for key, var in op.inputs.items()
    }
    if op.op_type in _BY_TORCH:
        return [_BY_TORCH[op.op_type](**{k: _tensor(v) for k, v in own.items()}).numpy()]
    made = getattr(Builder, op.op_type)(**own)
    if op.op_type.startswith("constexpr"):
        return [made.op.materialized_val_inference()]
    return [var.val for var in (made if isinstance(made, list | tuple) else [made])]


def _tensor(value):
    is_float = not isinstance(value, str) and np.asarray(value).dtype.kind == "f"
    return torch.tensor(value) if is_float else np.asarray(value).tolist()


def _convolution(function):
    def call(x, weight, strides, pad, dilations, groups, bias=None, **_):
        assert pad[::2] == pad[1::2]
        return function(x, weight, bias, strides, pad[::2], dilation=dilations, groups=groups)

    return call


def _batch_norm(x, mean, variance, gamma, beta, epsilon):
    return torch.nn.functional.batch_norm(x, mean, variance, gamma, beta, eps=float(epsilon))


def _max_pool(x, kernel_sizes, strides, pad, ceil_mode, **_):
    return torch.nn.functional.max_pool2d(x, kernel_sizes, strides, pad[::2], ceil_mode=ceil_mode)


# coremltools does not fold these.
_BY_TORCH = {
    "conv": _convolution(torch.nn.functional.conv2d),
    "conv_transpose": _convolution(torch.nn.functional.conv_transpose2d),
    "batch_norm": _batch_norm,
    "max_pool": _max_pool,
    "reduce_mean": lambda x, axes, keep_dims: x.mean(axes, keep_dims),
}

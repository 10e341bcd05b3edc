"""A network's layers as direct calls of CMSIS-NN, with random weights, to measure size and speed.

No interpreter is counted, which is to its advantage.
"""

import functools
import math
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from nuq_observers.integer import IntegerModel, operators
from nuq_observers.integer.model import graph_of

RANGE = "{-128, 127}"


@functools.cache
def library(checkout: Path) -> list[str]:
    """Compiles it, and gives the options that link it."""
    folder, include = Path(tempfile.mkdtemp()), f"-I{checkout.resolve() / 'Include'}"
    options = "-mcpu=cortex-m4", "-O2", "-ffunction-sections", "-fdata-sections", "-c", include
    sources = sorted(checkout.resolve().glob("Source/*/*.c"))
    subprocess.run(["arm-none-eabi-gcc", *options, *sources], cwd=folder, check=True)
    return [include, *map(str, sorted(folder.glob("*.o"))), "-lc", "-lgcc"]


def source(model: IntegerModel, bits: int) -> str:
    graph, names, lines = graph_of(model), ["(const int8_t *)input"], []
    for number, op in graph.numbered():
        if isinstance(op, operators.Reshape):
            names.append(names[op.inputs[0]])
            continue
        names.append(f"tensor{number}")
        inputs = [names[index] for index in op.inputs]
        call = " ".join(_statements(op, graph.tensors[op.inputs[0]].shape, inputs, names[-1], bits))
        lines.append(f"static int8_t {names[-1]}[{math.prod(op.shape)}];\n{{ {call} }}")
    return f"""#include <string.h>
#include "arm_nnfunctions.h"
#include "model.h"
static int32_t scratch[8192];
static const cmsis_nn_context context = {{scratch, sizeof scratch}};
int model_run(const uint8_t *input, uint8_t *output) {{
{chr(10).join(lines)}
memcpy(output, {names[-1]}, MODEL_OUTPUT_SIZE);
return 0;
}}
"""


def _statements(
    op: Any, given: tuple[int, ...], inputs: list[str], out: str, bits: int
) -> Iterator[str]:
    def constant(kind: str, name: str, members: object) -> str:
        return f"static const {kind} {name} = {{{members}}};"

    def array(kind: str, name: str, low: int, high: int, count: int) -> str:
        return constant(kind, f"{name}[]", str(torch.randint(low, high, (count,)).tolist())[1:-1])

    def checked(function: str, *arguments: object) -> str:
        return f"if ({function}({', '.join(map(str, arguments))})) __builtin_trap();"

    for name, shape in (("in", given), ("out", op.shape)):
        channels, height, width = (*shape, 1, 1)[:3]
        yield constant("cmsis_nn_dims", name, f"1, {height}, {width}, {channels}")
    if isinstance(op, operators.Sum):
        scaling = [128, 2**30, 0] * 2
        ends = -128, 2**30, -19, -128, 127, math.prod(op.shape)
        yield checked("arm_elementwise_add_s8", *inputs, *scaling, 20, out, *ends)
        return
    if isinstance(op, operators.AveragePool):
        yield constant("cmsis_nn_pool_params", "options", f"{{1, 1}}, {{0, 0}}, {RANGE}")
        yield checked("arm_avgpool_s8", "&context, &options, &in", *inputs, "&in, &out", out)
        return
    yield array("int8_t", "weights", -127, 128, op.channels * op.columns * bits // 8)
    yield array("int32_t", "bias", -1000, 1000, op.channels)
    if op.windows:
        (down, across), is_depthwise = op.windows, op.groups > 1
        yield array("int32_t", "multipliers", 2**30, 2**31, op.channels)
        yield array("int32_t", "shifts", -9, -7, op.channels)
        pointers = "(int32_t *)multipliers, (int32_t *)shifts"
        yield constant("cmsis_nn_per_channel_quant_params", "scaling", pointers)
        moves = (
            f"{{{across.stride}, {down.stride}}}, {{{across.padding}, {down.padding}}}, {{1, 1}}"
        )
        options = f"128, -128, {'1, ' * is_depthwise}{moves}, {RANGE}"
        yield constant(f"cmsis_nn_{'dw_' * is_depthwise}conv_params", "options", options)
        sizes = 1 if is_depthwise else op.channels, down.size, across.size, given[0]
        function = "arm_depthwise_conv_wrapper" if is_depthwise else "arm_convolve_wrapper"
    else:
        yield constant("cmsis_nn_per_tensor_quant_params", "scaling", f"{2**30}, -8")
        yield constant("cmsis_nn_fc_params", "options", f"128, 0, -128, {RANGE}")
        sizes, function = (op.columns, 1, 1, op.channels), "arm_fully_connected"
    yield constant("cmsis_nn_dims", "filter", str(sizes)[1:-1])
    given_first = "&context, &options, &scaling, &in", *inputs
    yield checked(f"{function}_s{bits}", *given_first, "&filter, weights, &out, bias, &out", out)

"""The `torch.library` operators, with their checks, fake kernels and gradients."""

from nuq_observers.ops import gradients as gradients  # Registers them.
from nuq_observers.ops.arguments import draw_seed, fake_quantize, keyed_generator, resolve_grid
from nuq_observers.ops.block_floats import block_float, block_float_gradient, block_float_into
from nuq_observers.ops.grids import (
    above,
    above_minima,
    absmax_scale,
    minima_of,
    round_onto,
    with_minima,
)
from nuq_observers.ops.operators import (
    block_range,
    block_scale,
    check_packed,
    dequantize,
    encode,
    mask_gradient,
    pack,
    quantize,
    round_to_grid,
    scale_and_round,
    unpack,
)
from nuq_observers.ops.product import WIDEST_ROTATION, change_basis, linear
from nuq_observers.ops.steps import RepeatedStep, step, step_gradients

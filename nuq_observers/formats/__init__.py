"""How a tensor is stored: codebooks, blocks, scales, and the table of named formats."""

from nuq_observers.formats.blocks import (
    ROWS,
    WHOLE,
    Blocks,
    Granularity,
    code_bits,
    compute_dtype,
    matrix_shape,
    packed_size,
)
from nuq_observers.formats.format import Codebook, Format, Grid
from nuq_observers.formats.named import FORMATS, format_named
from nuq_observers.formats.scales import ScaleRule

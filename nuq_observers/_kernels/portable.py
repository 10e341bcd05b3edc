"""The reference in operators that ONNX has. It serves while torch.onnx.export traces a model."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from nuq_observers._kernels import reference
from nuq_observers._kernels.reference import Seed
from nuq_observers._kernels.reference_step import Kernels
from nuq_observers.formats import Blocks, code_bits


class Portable(Kernels):
    """Nothing here looks at values, which a tracer does not have."""

    name = "onnx"

    def fake_quantize(
        self, x: Tensor, levels: Tensor, scale: Tensor, blocks: Blocks, seed: Seed
    ) -> Tensor:
        if seed is not None:
            raise RuntimeError("stochastic rounding cannot be exported to ONNX: call eval() first")
        scaled, levels = reference.divide(x, scale, blocks), levels.to(scale.dtype)
        middles, ties_go_up = reference.midpoints(levels)
        ties_go_up = ties_go_up & (middles > levels[..., :-1])
        codes, last = torch.zeros_like(scaled, dtype=torch.int64), levels.shape[-1] - 1
        for step in reversed(range(code_bits(last + 1))):
            higher = (codes + 2**step).clamp(max=last)
            middle, up = (reference.look_up(t, higher - 1, blocks) for t in (middles, ties_go_up))
            codes = torch.where((scaled > middle) | ((scaled == middle) & up), higher, codes)
        values = reference.decode(codes, levels, scale, blocks, x.dtype)
        return torch.where(scaled.isnan(), x, values)

    def dequantize(
        self, packed: Tensor, levels: Tensor, scale: Tensor, blocks: Blocks, dtype: torch.dtype
    ) -> Tensor:
        codes = self.unpack(packed, code_bits(levels.shape[-1]), math.prod(blocks.shape))
        codes = codes.reshape(blocks.shape)
        if not blocks.has_groups or scale.numel() == 1:
            return reference.decode(codes, levels, scale, blocks, dtype)
        # Spread over their groups first, the scales would be folded into a weight-sized constant.
        groups = blocks.gather(reference.look_up(levels.to(scale.dtype), codes, blocks), 0)
        return reference.narrow((groups * scale[..., None]).flatten(-2)[..., : blocks.row], dtype)

    def unpack(self, packed: Tensor, bits: int, count: int) -> Tensor:
        """Returns int64. Each `bits` bytes hold eight codes, and each code lies in two of them."""
        rows = F.pad(_kept_as_bytes(packed), (0, -packed.shape[0] % bits)).reshape(-1, bits).long()
        starts = [divmod(i * bits, 8) for i in range(8)]
        low = rows[:, [byte for byte, _ in starts]]
        high = rows[:, [min(byte + 1, bits - 1) for byte, _ in starts]]
        places = torch.tensor([2**bit for _, bit in starts], device=packed.device)
        return ((low + 256 * high) // places % 2**bits).flatten()[:count]


def _kept_as_bytes(packed: Tensor) -> Tensor:
    """The bytes as floats, through the one operator that no optimiser folds into a constant."""
    if not torch.compiler.is_compiling():
        raise RuntimeError("a quantized model needs torch.onnx.export(..., dynamo=True)")
    inputs = packed, torch.ones((), dtype=torch.float32, device=packed.device)
    return torch.onnx.ops.symbolic(
        "DequantizeLinear", inputs, dtype=torch.float32, shape=packed.shape
    )

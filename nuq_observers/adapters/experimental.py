"""The classes and functions of `nuq_observers.compat`."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nuq_observers import levels
from nuq_observers._support import checks
from nuq_observers._support.devices import in_float64
from nuq_observers.formats import Grid
from nuq_observers.observers.apot import APoTObserver
from nuq_observers.observers.base import equalizer_of, quantizer_of, role_for
from nuq_observers.qat import FakeQuantize


def _ranks(x: Tensor, table: Tensor) -> Tensor:
    """The place of each value's nearest level. A tie goes to the lower, and the first of equals."""
    values = in_float64(x.detach()).contiguous()
    table = table.to(values.device).double()
    if table.dim() != 1 or not len(table) or not (table.diff() >= 0).all():
        raise ValueError("quantization_levels must be one sorted, non-empty row of numbers")
    nearest = torch.bucketize(values, (table[:-1] + table[1:]) / 2)
    return torch.searchsorted(table, table)[nearest].to(x.device)


def _as_tensor(x: Any) -> Tensor:
    return x if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float64)


def float_to_apot(x: Any, levels: Any, indices: Any, alpha: Any = None) -> Tensor:
    """The code of the nearest level, for a number or a tensor. Out of range, that of an end."""
    x = _as_tensor(x)
    if x.isnan().any():
        raise ValueError("NaN has no APoT code")
    return torch.as_tensor(indices, device=x.device)[_ranks(x, torch.as_tensor(levels))]


def apot_to_float(x_apot: Any, levels: Any, indices: Any) -> Tensor:
    """The level that each code stands for."""
    codes = _as_tensor(x_apot)
    known, order = torch.as_tensor(indices, device=codes.device).sort()
    places = torch.searchsorted(known, codes.to(known.dtype).contiguous()).clamp(max=len(known) - 1)
    if (wrong := known[places] != codes).any():
        raise ValueError(f"{codes[wrong][0].item():g} is not one of the codes in level_indices")
    return torch.as_tensor(levels, device=codes.device)[order[places]]


def quant_dequant_util(x: Any, levels: Any, indices: Any) -> Tensor:
    """The nearest level. NaN stays NaN."""
    values, table = _as_tensor(x), torch.as_tensor(levels)
    rounded = table.to(values.device)[_ranks(values, table)].masked_fill(values.isnan(), torch.nan)
    return rounded.to(x.dtype) if isinstance(x, Tensor) and x.is_floating_point() else rounded


class APoTQuantizer:
    """Rounds with the four values that `APoTObserver.calculate_qparams` returns."""

    def __init__(
        self, alpha: Tensor, gamma: Tensor, quantization_levels: Tensor, level_indices: Tensor
    ) -> None:
        self.alpha, self.gamma = alpha, gamma
        self.quantization_levels, self.level_indices = quantization_levels, level_indices

    def quantize(self, tensor2quantize: Tensor) -> "TensorAPoT":
        """The codes of the nearest levels. The input is not changed."""
        codes = float_to_apot(tensor2quantize, self.quantization_levels, self.level_indices)
        return TensorAPoT(self, codes)

    def dequantize(self, apot_tensor: "TensorAPoT") -> Tensor:
        """The levels that the codes stand for."""
        return apot_to_float(apot_tensor.data, self.quantization_levels, self.level_indices)

    def quant_dequant(self, tensor2quantize: Tensor) -> Tensor:
        """The nearest levels."""
        return quant_dequant_util(tensor2quantize, self.quantization_levels, self.level_indices)

    def q_apot_alpha(self) -> float:
        """The clipping threshold. PyTorch's package declares this, and raises."""
        return float(self.alpha)


class TensorAPoT:
    """APoT codes in `data`, as int32, with the `quantizer` that made them."""

    def __init__(self, quantizer: APoTQuantizer, apot_data: Tensor) -> None:
        self.quantizer, self.data = quantizer, apot_data.int()

    def int_repr(self) -> Tensor:
        """The codes."""
        return self.data


def quantize_APoT(
    tensor2quantize: Tensor,
    alpha: Tensor,
    gamma: Tensor,
    quantization_levels: Tensor,
    level_indices: Tensor,
) -> TensorAPoT:
    """`APoTQuantizer.quantize`, as a function."""
    return APoTQuantizer(alpha, gamma, quantization_levels, level_indices).quantize(tensor2quantize)


def dequantize_APoT(apot_tensor: TensorAPoT) -> Tensor:
    """`APoTQuantizer.dequantize`, with the tensor's own quantizer."""
    return apot_tensor.quantizer.dequantize(apot_tensor)


def quant_dequant_APoT(
    tensor2quantize: Tensor,
    alpha: Tensor,
    gamma: Tensor,
    quantization_levels: Tensor,
    level_indices: Tensor,
) -> Tensor:
    """`APoTQuantizer.quant_dequant`, as a function."""
    return quant_dequant_util(tensor2quantize, quantization_levels, level_indices)


class fake_quantize_function(torch.autograd.Function):
    """Rounds going forward. The gradient passes where ``|x| <= alpha``."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        alpha: Tensor,
        gamma: Tensor,
        quantization_levels: Tensor,
        level_indices: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(x.abs() <= float(alpha))
        return quant_dequant_util(x, quantization_levels, level_indices)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient.where(ctx.saved_tensors[0], 0), None, None, None, None


class APoTFakeQuantize(FakeQuantize):
    """Rounds onto APoT levels that span the largest magnitude seen, updated on every call.

    Once it has seen a negative value, one of its `b` bits is the sign. `nuq.convert` packs it.
    """

    _max_bits = APoTObserver._max_bits
    alpha: Any = None
    gamma: Any = None
    quantization_levels: Any = None
    level_indices: Any = None

    def __init__(
        self, observer: Callable[..., APoTObserver] = APoTObserver, **observer_kwargs: Any
    ) -> None:
        super().__init__(observer, **{"clip": "max", **observer_kwargs})
        built = self.activation_post_process
        if not isinstance(built, APoTObserver) or not quantizer_of(built).spec.is_whole:
            raise ValueError(
                f"APoTFakeQuantize takes an APoTObserver for a whole tensor, got {built}"
            )

    def calculate_qparams(  # type: ignore[override]
        self, signed: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        if sys._getframe(1).f_globals["__name__"].startswith("torch.ao."):
            return super().calculate_qparams()  # Torch's convert would make int8 of the answer.
        return self.activation_post_process.calculate_qparams(signed)

    def _grid(self) -> Grid:
        table = self._parameters_in_use()[2].unique()
        format = quantizer_of(self.activation_post_process).spec.format
        return Grid(checks.table(table if table.any() else [0, 1]), torch.ones(()), format)

    def forward(self, X: Tensor) -> Tensor:
        quantizer_of(self.activation_post_process, role_for(X))
        if (own := equalizer_of(self.activation_post_process)) and not own.is_pinned:
            own.write(None, is_pinned=True)  # Its four parameters say all that it does.
        if self._observing:
            self.activation_post_process(X)
            self._update()
        if not self._quantizing:
            return X
        return fake_quantize_function.apply(X, *self._parameters_in_use())

    def _shipped(self, weight: Tensor) -> tuple[Tensor, Grid]:
        return quant_dequant_APoT(weight, *self._parameters_in_use()), self._grid()

    def _parameters_in_use(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        if self.quantization_levels is None:
            raise quantizer_of(self.activation_post_process).too_early()
        return self.alpha, self.gamma, self.quantization_levels, self.level_indices

    def _update(self) -> None:
        observer: Any = self.activation_post_process
        if observer.min_val.numel():
            fitted = _fitting(observer)
            self.alpha, self.gamma, self.quantization_levels, self.level_indices = fitted

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        inner = f"{prefix}activation_post_process."  # Torch would load it only after this returns.
        own = {key.removeprefix(inner): t for key, t in state_dict.items() if key.startswith(inner)}
        self.activation_post_process.load_state_dict(own, strict=False)
        self._update()


def _fitting(observer: APoTObserver) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """PyTorch's parameters. For signed data up to 8 bits, with levels that fit in those bits."""
    signed = bool(observer.min_val < 0)
    if not signed or observer.b > checks.MAX_BITS:
        return observer.calculate_qparams(signed)
    alpha, gamma, _, _ = observer.calculate_qparams(False)
    table = levels.apot(observer.b, observer.k) * alpha
    return alpha, gamma, table, torch.arange(len(table))


class LinearAPoT(nn.Module):
    """``activation @ weight.T``, with `weight` on APoT levels."""

    weight: Tensor

    def __init__(self, weight2quantize: Tensor, b: int, k: int) -> None:
        super().__init__()
        if weight2quantize.dim() != 2:
            raise ValueError(f"the weight must be a matrix, got {tuple(weight2quantize.shape)}")
        weight = weight2quantize.detach()
        weight = weight if weight.is_floating_point() else weight.float()
        observer = APoTObserver(b, k)
        observer(weight)
        self.b, self.k, self.n = b, k, observer.n
        self.alpha, self.gamma, self.quantization_levels, self.level_indices = _fitting(observer)
        rounded = quant_dequant_util(weight, self.quantization_levels, self.level_indices)
        self.register_buffer("weight", rounded)

    def forward(self, activation: Tensor) -> Tensor:
        return nn.functional.linear(activation.to(self.weight.dtype), self.weight)

"""A shift and a scale for each channel of an activation, and how a layer takes them in.

Channels of unequal size waste most levels of a shared table. So the quantizer rounds
``(x - shift) / scale``. The layer then multiplies by ``weight * scale``, which is what lies on the
weight's codebook, and adds what the shift took away. Where no layer does so, the quantizer undoes
both itself.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nuq_observers.formats import compute_dtype
from nuq_observers.nn.kinds import kind_of, weight_view
from nuq_observers.nn.offload import Weights

# torch.ao's name for an activation's quantizer, so that its tools find our modules too.
ACTIVATION = "activation_post_process"


class Equalization(NamedTuple):
    """Its vectors are float32.

    Attributes:
        axis: that of the channels, counted from the end.
        is_folded: whether a layer takes it in.
        bias: what that layer adds to its outputs, if that does not follow from its float weight.
        is_pending: whether the quantizer is switched off, and so leaves the layer to apply it.
    """

    scale: Tensor
    shift: Tensor | None
    axis: int
    is_folded: bool
    bias: Tensor | None = None
    is_pending: bool = False

    def check(self, x: Tensor) -> None:
        if x.dim() < -self.axis or x.shape[self.axis] != self.scale.shape[0]:
            raise ValueError(
                f"the quantizer was calibrated on {len(self.scale)} channels along dimension "
                f"{self.axis}, and got the shape {tuple(x.shape)}: calibrate on such inputs too"
            )

    def apply(self, x: Tensor) -> Tensor:
        if not self.is_folded:  # No layer would refuse what broadcasting lets through.
            self.check(x)
        x = x if self.shift is None else x - self._along(self.shift, x)
        return x / self._along(self.scale, x)

    def observed(self, x: Tensor) -> Tensor:
        """As `apply`, but an attention mask stays one, which the statistics leave out."""
        return self.apply(x).where(x > torch.finfo(x.dtype).min / 128 * 127, x)

    def undo(self, x: Tensor) -> Tensor:
        x = x * self._along(self.scale, x)
        return x if self.shift is None else x + self._along(self.shift, x)

    def finish(self, rounded: Tensor) -> Tensor:
        return rounded if self.is_folded else self.undo(rounded)

    # In the layer

    def for_padding(self, layer: Any, x: Tensor) -> Tensor:
        """Padding stands for the float input's zero, so such a layer gets its shift back."""
        if self.shift is None or not kind_of(layer).pads_with_zeros(layer):
            return x
        return x + self._along(self.shift / self.scale, x)

    def fold(self, layer: Any, matrix: Tensor) -> Tensor:
        return (_by_groups(layer, matrix) * columns(layer, self.scale.to(matrix))).flatten(0, 1)

    def unfold(self, layer: Any, matrix: Tensor) -> Tensor:
        return (_by_groups(layer, matrix) / columns(layer, self.scale.to(matrix))).flatten(0, 1)

    def shifted(self, layer: Any, matrix: Tensor) -> Tensor:
        """What a matrix in the float layer's units makes of the shift."""
        assert self.shift is not None
        matrix = _by_groups(layer, matrix.to(compute_dtype(matrix.dtype)))
        return (matrix * columns(layer, self.shift.to(matrix))).sum(2).flatten()

    def bias_for(self, layer: Any, matrix: Tensor, rounded: Tensor) -> Tensor | None:
        """The float matrix multiplies the shift, so that rounding errors meet only the rest."""
        if self.bias is not None or self.shift is None:
            return self.bias
        if kind_of(layer).pads_with_zeros(layer):
            matrix = matrix - self.unfold(layer, rounded)
        return self.shifted(layer, matrix)

    def with_bias(self, y: Tensor, bias: Tensor | None) -> Tensor:
        return y if bias is None else y + self._along(bias, y)

    def stand_ins(self, layer: Any, rounded: Tensor) -> dict[str, Tensor]:
        """The parameters with which the float layer does what it will do with `rounded`."""
        view = weight_view(layer, rounded)
        matrix = self.unfold(layer, view.to_matrix(rounded))
        found = {"weight": view.from_matrix(matrix)}
        if self.shift is not None:
            bias = self.shifted(layer, view.to_matrix(layer.weight) - matrix).to(rounded.dtype)
            found["bias"] = bias if layer.bias is None else bias + layer.bias
        return found

    def float_weight(self, layer: Any, rounded: Tensor) -> Tensor:
        """What multiplies the float input in place of `rounded` and `bias`, as nearly as any."""
        view = weight_view(layer, rounded)
        matrix = self.unfold(layer, view.to_matrix(rounded).to(compute_dtype(rounded.dtype)))
        if self.shift is not None and self.bias is not None:
            missing = self.bias.to(matrix)
            if not kind_of(layer).pads_with_zeros(layer):
                missing = missing - self.shifted(layer, matrix)
            shift = columns(layer, self.shift.to(matrix))
            direction = (shift / shift.square().sum(2, keepdim=True)).nan_to_num(0, 0, 0)
            matrix = matrix + (_by_groups(layer, missing[:, None]) * direction).flatten(0, 1)
        return view.from_matrix(matrix).to(rounded.dtype)

    def _along(self, vector: Tensor, x: Tensor) -> Tensor:
        return vector.to(x).view(-1, *[1] * (-1 - self.axis))


def folded_into(layer: Any) -> Equalization | None:
    """That of the layer's input, if the layer takes one in."""
    found = getattr(layer._modules.get(ACTIVATION), "equalization", None)
    return found if found is not None and found.is_folded else None


def columns(layer: Any, vector: Tensor) -> Tensor:
    """From a value for each input channel, one for each column: (groups, 1, columns)."""
    kind = kind_of(layer)
    grouped = vector.view(kind.input_groups(layer), 1, -1, 1)
    return grouped.expand(-1, -1, -1, kind.columns_per_channel(layer)).flatten(2)


def channel_sizes(layer: Any, rows_have_scales: bool) -> Tensor:
    weight = Weights(layer).fetch(layer.weight) if layer.weight.is_meta else layer.weight.detach()
    return sizes_of(layer, weight, rows_have_scales)


def sizes_of(layer: Any, weight: Tensor, rows_have_scales: bool) -> Tensor:
    """How large the weights on each input channel are, beside the others under the same scale."""
    squares = weight_view(layer, weight).to_matrix(weight).float()
    squares = (squares / squares.abs().max()).square()
    if rows_have_scales:
        squares = squares / squares.mean(1, keepdim=True)
    by_column = _by_groups(layer, torch.nan_to_num(squares, 0, 0, 0)).mean(1)
    return by_column.reshape(-1, kind_of(layer).columns_per_channel(layer)).mean(1).sqrt()


def _by_groups(layer: Any, matrix: Tensor) -> Tensor:
    return torch.unflatten(matrix, 0, (kind_of(layer).input_groups(layer), -1))

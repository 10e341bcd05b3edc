"""What calibration measures of a layer's inputs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nuq_observers._kernels.reference import all_ordinary, is_ordinary
from nuq_observers._support.pickling import pickled
from nuq_observers._support.tracing import statistics_mode
from nuq_observers.formats import compute_dtype
from nuq_observers.nn.kinds import experts, kind_of


def fits(layer: Any, x: Any) -> bool:
    """Whether `x` is what the weight multiplies. A subclass's forward may take something else."""
    is_plain = isinstance(x, Tensor) and x.is_floating_point() and not x.is_nested
    return is_plain and x.numel() > 0 and kind_of(layer).fits(layer, x)


def ordinary_part(x: Tensor) -> Tensor:
    """`x`, with zero for NaN, infinities and masks."""
    x = x.detach()
    return x if all_ordinary(x) else x.where(is_ordinary(x), 0)


def input_shapes(layer: nn.Module) -> dict[str, tuple[int, int]]:
    """For each weight, the groups and the columns of what its matrix multiplies."""
    kind = kind_of(layer)
    views = {key: kind.view(layer, getattr(layer, key)) for key in kind.weight_names(layer)}
    return {key: (kind.input_groups(layer), view.matrix_shape[1]) for key, view in views.items()}


def column_energy(x: Tensor, column_sums: Callable[[Tensor], Tensor]) -> Tensor:
    """Sums of the squares of `x`, in float64 on the CPU."""
    x = ordinary_part(x).to(compute_dtype(x.dtype))
    unit = x.abs().max().clamp(min=1e-30)  # Squares must not overflow.
    return column_sums((x / unit).float().square_()).cpu().double() * float(unit) ** 2


class Energy(NamedTuple):
    """The sums of squares of a weight's inputs as (groups, columns), and each expert's samples."""

    sums: Tensor
    samples: Tensor | None = None


def split_energy(layer: nn.Module, sums: Tensor) -> dict[str, Energy]:
    """`InputEnergy.sums`, by weight."""
    if not kind_of(layer).is_stack:
        return {"weight": Energy(sums)}
    shapes = input_shapes(layer)
    parts = sums.split([columns + 1 for _, columns in shapes.values()], 1)
    return {key: Energy(p[:, :-1], p[:, -1]) for key, p in zip(shapes, parts, strict=True)}


def add_rows(energy: Energy, expert: int, rows: Tensor) -> None:
    assert energy.samples is not None
    if len(rows):
        energy.sums[expert] += column_energy(rows, lambda squares: squares.sum(0))
        energy.samples[expert] += rows.any(1).sum().item()  # Dense routing pads with zeros.


@pickled
class InputEnergy(nn.Module):
    """Sums the squares of what each column of a weight multiplies, over the calibration batches.

    The weights of experts lie side by side in `sums`, each followed by a count of samples.
    """

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        groups, columns = zip(*input_shapes(layer).values(), strict=True)
        width = sum(columns) + len(columns) * kind_of(layer).is_stack
        # Not a buffer, which `.half()` would round and DDP would overwrite.
        with statistics_mode():
            self.sums = torch.zeros(groups[0], width, dtype=torch.float64, device="cpu")

    def add(self, layer: nn.Module, x: Any) -> None:
        if fits(layer, x) and not x.is_meta:
            with statistics_mode():
                self.sums += column_energy(x, functools.partial(kind_of(layer).column_sums, layer))

    def add_experts(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        with statistics_mode():
            parts = split_energy(layer, self.sums)
            experts.show_inputs(
                layer, args, kwargs, lambda key, expert, rows: add_rows(parts[key], expert, rows)
            )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + "sums"] = self.sums.clone()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        *_, missing_keys, _, errors = args
        sums = state_dict.get(key := prefix + "sums")
        if sums is None:
            missing_keys.append(key)
        elif sums.shape != self.sums.shape or not (sums.isfinite() & (sums >= 0)).all():
            errors.append(f"{key} must be {tuple(self.sums.shape)} finite sums of squares")
        else:
            self.sums.copy_(sums)

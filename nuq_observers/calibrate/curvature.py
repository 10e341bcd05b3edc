"""How much the model's output cares for each direction of a layer's output."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from nuq_observers._support import ranks
from nuq_observers._support.devices import seeded
from nuq_observers.calibrate import outputs
from nuq_observers.model.batches import Numbered
from nuq_observers.model.shelf import Shelf
from nuq_observers.model.watchers import unwatched
from nuq_observers.model.workspace import Workspace
from nuq_observers.nn.kinds import experts, kind_of, weight_view

_BAND = 1024  # Only outputs within a run of this many are related, which bounds the memory.
LEAST_PASSES = 8  # Backward passes, however few the batches.
_LONGEST = 2  # Times the median gradient. A few tokens, such as the first, would drown the rest.


@dataclasses.dataclass
class Curvature:
    """The diagonal blocks of the sum of ``g^T g``, over clipped gradients g of the output."""

    bands: list[Tensor]
    samples: int = 0
    dtype: torch.dtype = torch.float32  # Of the products.

    @unwatched()
    def add(self, rows: Tensor) -> None:
        rows = rows.float().nan_to_num(0, 0, 0)
        if (lengths := rows.norm(dim=1, keepdim=True)).any():
            rows = rows * (_LONGEST * lengths[lengths > 0].median() / lengths).clamp(max=1)
        for band, own in zip(self.bands, rows.tensor_split(len(self.bands), 1), strict=True):
            sums = band.to(own.device)
            if self.dtype is torch.float32:
                sums.addmm_(own.T, own)
            else:
                sums += (own := own.to(self.dtype)).T @ own
            band.copy_(sums)
        self.samples += len(rows)


def covers(layer: Any) -> bool:
    """Whether its weight, or the last of its experts' weights, can be rounded by the curvature."""
    kind = kind_of(layer)
    return kind.is_stack or (kind.has_input_rows and kind.input_groups(layer) == 1)


def nbytes(layer: Any) -> int:
    return 4 * sum(size**2 for size in _band_sizes(layer)) if covers(layer) else 0


def measure(
    space: Workspace,
    names: Sequence[str],
    batches: Sequence[Numbered],
    progress: bool,
    shelf: Shelf | None = None,
    lent_room: float = 0.0,
) -> dict[str, Curvature]:
    """By backward passes of probes through the float model. A layer without gradient has none.

    Args:
        shelf: takes the result, and what one batch saves for its backward pass.
        lent_room: the further bytes of the device that are free until this returns.
    """
    layers: dict[str, Any] = {name: space.model.get_submodule(name) for name in names}
    shelf = shelf or Shelf(math.inf)

    def empty(layer: Any) -> Curvature:
        device = space.weights.device or space.weights.home(_last_weight(layer))
        zeros = functools.partial(torch.zeros, dtype=torch.float32, device=device)
        return Curvature(
            [shelf.put(zeros(size, size)) for size in _band_sizes(layer)], 0, space.dtype
        )

    found = {
        name: empty(layer)
        for name, layer in layers.items()
        if covers(layer) or kind_of(layer).looks_up
    }
    shelf.room += lent_room
    anchor = torch.zeros((), device="cpu", requires_grad=True)

    def watch(name: str, layer: Any, args: Any, output: Any) -> Any:
        axis = kind_of(layer).channel_axis(layer) or -1
        count = sum(map(len, found[name].bands))
        if not isinstance(output, Tensor) or output.shape[axis:][:1] != (count,):
            return output  # A subclass has made something else of the product.
        if not torch.is_grad_enabled():
            return output
        output = output + anchor  # The gradient must pass here, though no weight needs one.
        output.register_hook(lambda g: found[name].add(g.movedim(axis, -1).reshape(-1, count)))
        return output

    with (
        contextlib.ExitStack() as exits,
        space.differentiating(),
        space.shelving(shelf),
        space.narrowing(),
    ):
        for name in found:
            hook = functools.partial(watch, name)
            exits.enter_context(layers[name].register_forward_hook(hook, prepend=True))
        bar = tqdm(batches if found else (), "Curvature", unit="batch", disable=not progress)
        try:
            for _ in probe_gradients(space, space.model, bar, [anchor], None, ranks.place()[0]):
                pass  # The hooks take the gradients.
        except RuntimeError as error:
            raise outputs.failed_backward(error) from error
    for own in found.values():
        own.samples = sum(ranks.gather("samples", own.samples))
        for band in own.bands:
            ranks.add_up(band)
    return {
        name: own
        for name, own in found.items()
        if any(map(torch.any, own.bands)) and all(band.isfinite().all() for band in own.bands)
    }


def probe_gradients(
    space: Workspace, model: nn.Module, batches: Any, inputs: Any, metric: str | None, seed: int
) -> Iterator[Sequence[Tensor | None]]:
    """The gradients in `inputs` of each random probe."""
    generator = seeded(space.device, seed)
    for batch in batches:
        with space.differentiating():
            leaves, as_logits = outputs.differentiable(space.run(model, batch), metric)
        for _ in range(math.ceil(LEAST_PASSES / len(batches))):
            with unwatched():
                probes = [outputs.probe(leaf.detach(), as_logits, generator) for leaf in leaves]
            yield torch.autograd.grad(leaves, inputs, probes, retain_graph=True, allow_unused=True)
        del leaves, probes


def _last_weight(layer: Any) -> Tensor:
    return getattr(layer, experts.DOWN if kind_of(layer).is_stack else "weight")


def _band_sizes(layer: nn.Module) -> list[int]:
    view = weight_view(layer, _last_weight(layer))
    rows = (view.of_expert if view.is_stack else view).matrix_shape[kind_of(layer).looks_up]
    count = math.ceil(rows / _BAND)
    return [rows // count + (band < rows % count) for band in range(count)]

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
from nuq_observers.calibrate import outputs
from nuq_observers.model.batches import Numbered
from nuq_observers.model.workspace import Workspace
from nuq_observers.nn.kinds import kind_of, weight_view

_BAND = 1024  # Only outputs within a run of this many are related, which bounds the memory.
LEAST_PASSES = 8  # Backward passes, however few the batches.
_LONGEST = 2  # Times the median gradient. A few tokens, such as the first, would drown the rest.


@dataclasses.dataclass
class Curvature:
    """The diagonal blocks of the sum of ``g^T g``, over clipped gradients g of the output."""

    bands: list[Tensor]
    samples: int = 0

    def add(self, rows: Tensor) -> None:
        rows = rows.float().nan_to_num(0, 0, 0)
        if (lengths := rows.norm(dim=1, keepdim=True)).any():
            rows = rows * (_LONGEST * lengths[lengths > 0].median() / lengths).clamp(max=1)
        for band, own in zip(self.bands, rows.tensor_split(len(self.bands), 1), strict=True):
            band.addmm_(own.T, own)
        self.samples += len(rows)


def covers(layer: Any) -> bool:
    return kind_of(layer).has_input_rows and kind_of(layer).input_groups(layer) == 1


def nbytes(layer: Any) -> int:
    return 4 * sum(size**2 for size in _band_sizes(layer)) if covers(layer) else 0


def measure(
    space: Workspace, names: Sequence[str], batches: Sequence[Numbered], progress: bool
) -> dict[str, Curvature]:
    """By backward passes of probes through the float model. A layer without gradient has none."""
    layers: dict[str, Any] = {name: space.model.get_submodule(name) for name in names}
    found = {
        name: Curvature([m.weight.new_zeros(n, n, dtype=torch.float32) for n in _band_sizes(m)])
        for name, m in layers.items()
        if covers(m)
    }
    anchor = torch.zeros((), device="cpu", requires_grad=True)

    def watch(name: str, layer: Any, args: Any, output: Any) -> Any:
        axis = -1 if kind_of(layer).is_dense else 1 - layer.weight.dim()
        count = sum(map(len, found[name].bands))
        if not isinstance(output, Tensor) or output.shape[axis:][:1] != (count,):
            return output  # A subclass has made something else of the product.
        if not torch.is_grad_enabled():
            return output
        output = output + anchor  # The gradient must pass here, though no weight needs one.
        output.register_hook(lambda g: found[name].add(g.movedim(axis, -1).reshape(-1, count)))
        return output

    with contextlib.ExitStack() as exits, space.differentiating():
        for name in found:
            hook = functools.partial(watch, name)
            exits.enter_context(layers[name].register_forward_hook(hook, prepend=True))
        bar = tqdm(batches if found else (), "Curvature", unit="batch", disable=not progress)
        try:
            for _ in probe_gradients(space, space.model, bar, [anchor], None, ranks.place()[0]):
                pass  # The hooks take the gradients.
        except RuntimeError as error:
            raise outputs.NoGradientError(f"the backward pass failed: {error}") from error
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
    generator = torch.Generator().manual_seed(seed)
    for batch in batches:
        with space.differentiating():
            leaves, as_logits = outputs.differentiable(space.run(model, batch), metric)
        for _ in range(math.ceil(LEAST_PASSES / len(batches))):
            probes = [outputs.probe(leaf.detach(), as_logits, generator) for leaf in leaves]
            yield torch.autograd.grad(leaves, inputs, probes, retain_graph=True, allow_unused=True)
        del leaves, probes


def _band_sizes(layer: nn.Module) -> list[int]:
    rows = weight_view(layer, layer.weight).matrix_shape[0]  # type: ignore[arg-type]
    count = math.ceil(rows / _BAND)
    return [rows // count + (band < rows % count) for band in range(count)]

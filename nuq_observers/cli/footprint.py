"""The bytes that the result and the work will take, from the model's shapes alone."""

import warnings
from typing import Any

import torch

from nuq_observers.adapters.hf.sampling import cache_width
from nuq_observers.calibrate import curvature, solver
from nuq_observers.calibrate.recipe import Recipe
from nuq_observers.model.rules import Rules
from nuq_observers.model.workspace import blocks
from nuq_observers.nn import inputs
from nuq_observers.nn.history import OUTPUT_AWARE
from nuq_observers.storage.shards import weight_count

_FRAGMENTATION = 1.25  # What the allocator takes for each byte of tensors that come and go.


class Shape:
    """The sizes of a language model, which may be on the meta device.

    Attributes:
        layers: those that `rules` quantize, and `chosen` is the number of their weights.
        inner: the widest input of any of them.
        cached: the keys that a block keeps for each token.
    """

    def __init__(self, model: Any, rules: Rules | None = None) -> None:
        self.config, self.weights = model.config.get_text_config(), model.num_parameters()
        self.vocabulary, self.hidden = model.get_input_embeddings().weight.shape
        self.blocks, self.cached = max(len(blocks(model)), 1), cache_width(self.config)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The work itself warns of layers that stay float.
            self.layers = list(map(model.get_submodule, rules.select(model) if rules else ()))
        self.chosen = sum(map(weight_count, self.layers))
        widths = (width for own in self.layers for _, width in inputs.input_shapes(own).values())
        self.inner = max(widths, default=self.hidden)

    def held(self, dtype: torch.dtype, streams: bool) -> int:
        """The float weights on the device: all, or else two blocks and what lies outside them."""
        ends = min(2 * self.vocabulary * self.hidden, self.weights - self.chosen)
        some = ends + 2 * (self.weights - ends) // self.blocks
        return int(dtype.itemsize * (some if streams else self.weights))

    def logits(self, tokens: int) -> int:
        """Those of two models in float32, and as much again to compare them."""
        return int(16 * tokens * self.vocabulary)

    def calibrating(self, recipe: Recipe, tokens: int, batch: int, dtype: torch.dtype) -> int:
        """Beside the weights. `batch` is the tokens of one batch."""
        # What a block holds for one token, at its widest layer.
        each = dtype.itemsize * 3 * (self.hidden + self.inner)
        solving = max(map(solver.bytes_for_weights, self.layers)) + 2 * tokens * each // 3
        if OUTPUT_AWARE not in recipe.steps:
            return int(_FRAGMENTATION * solving)
        # Of these, what exceeds the budget waits on the host or the disk.
        backward = batch * self.blocks * each + self.logits(batch)
        return int(
            sum(map(curvature.nbytes, self.layers)) + _FRAGMENTATION * max(solving, backward)
        )

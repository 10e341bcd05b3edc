"""The prepared model: floats in training, and the chip's very codes in `eval()`."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nuq_observers import qat
from nuq_observers._support import ao, ranks
from nuq_observers._support.devices import float64_home
from nuq_observers.calibrate.pipeline import quantize_model
from nuq_observers.integer import equalizing
from nuq_observers.integer.operators.base import walk
from nuq_observers.integer.stage import Accumulating, Stage
from nuq_observers.integer.stages import Product
from nuq_observers.integer.tables import Table, check_batches, encode_input, step_in_use
from nuq_observers.model import config, warm_start
from nuq_observers.model.config import is_switched_off
from nuq_observers.model.conversion import ConvertsElsewhere
from nuq_observers.model.plan import naming
from nuq_observers.model.rules import Rules
from nuq_observers.model.sites import INPUT, Site
from nuq_observers.nn.replicas import copy_sharing

_KEPT_BYTES = 2**30


class Calibration:
    """How post-training quantization will fit the weights, and the batches that it keeps for that.

    Attributes:
        qconfigs: by the index of each `Product`.
    """

    def __init__(self, qconfigs: dict[int, Any], error_feedback: bool) -> None:
        self.qconfigs, self.error_feedback = qconfigs, error_feedback
        self.batches: list[Tensor] = []
        self.nbytes = 0

    def keep(self, x: Tensor) -> None:
        had_room, self.nbytes = self.nbytes <= _KEPT_BYTES, self.nbytes + x.nbytes
        if self.nbytes <= _KEPT_BYTES or not self.batches:
            self.batches.append(x.detach().to("cpu", copy=True))
        elif had_room:
            message = f"the weights are fitted to the first {len(self.batches)} batches, or 1 GiB."
            warnings.warn(message, stacklevel=2)


Recipe = Calibration  # Its name in pickles of release 0.2.


class PreparedModel(ConvertsElsewhere, nn.Module):
    """What `prepare` and `prepare_qat` return. It takes and returns floats, as the model did."""

    def __init__(
        self, shape: Sequence[int], quantizer: nn.Module, stages: Sequence[Stage], recipe: Any
    ) -> None:
        super().__init__()
        self.input_shape, self._recipe = tuple(shape), recipe
        self.quantizer: Any = quantizer
        self.stages: Any = nn.ModuleList(stages)

    def forward(self, x: Tensor) -> Tensor:
        check_batches([x], [self.input_shape])
        if _is_calibrating(self):
            self._recipe.keep(x)
        quantizers = _quantizers(self)
        if self.training or not quantizers or any(map(is_switched_off, quantizers)):
            return self._in_floats(x)
        needs_floats = torch.is_grad_enabled() or any(map(qat.is_calibrating, quantizers))
        floats = self._in_floats(x) if needs_floats else None
        codes, table = self._in_codes(x)
        y = table.decode(codes).to(x.dtype)
        return y if floats is None else y + (floats - floats.detach())

    def codes(self, x: Tensor) -> Tensor:
        """The output's codes in `eval()`. They are those that the converted model gives."""
        check_batches([x], [self.input_shape])
        require_rounding(self)
        return self._in_codes(x)[0]

    def freeze(self, *, progress: bool = True) -> None:
        """Ends the calibration of a model from `prepare`, and fits its weights. `convert` calls it.

        From then on the model rounds. On an error it is unchanged.
        """
        if not _is_calibrating(self):
            return
        recipe, plain = self._recipe, copy_sharing(self, [*self.parameters(), self._recipe])
        if not recipe.batches:
            raise ValueError("the model is not calibrated: run batches through it first")
        with ranks.among_replicas(self):
            for quantizer in _quantizers(self, weights=False):
                quantizer.calculate_levels()
        for module in (plain, *plain.stages):
            module.quantizer = module.weight_quantizer = None
        paths, sites = {}, {}
        for index, own in recipe.qconfigs.items():
            name, stage = f"stages.{index}.layer", self.stages[index]
            activation = functools.partial(equalizing.pinned, own.activation, stage)
            paths[name] = ao.QConfig(activation=activation, weight=own.weight)
            sites[Site(name, "weight")] = stage.weight_quantizer
            # It stands in for the quantizer of the layer's input, which other layers may share.
            sites[Site(name, INPUT)] = config.build(activation, "activation", name, qat=True)
            plain.stages[index].source = None
        if paths:
            options = {"error_feedback": recipe.error_feedback, "progress": progress}
            packed = quantize_model(plain, Rules(paths=paths), recipe.batches, **options)
            warm_start.fill(plain, warm_start.plan(packed, plain, sites))
        for quantizer in _quantizers(self):
            quantizer.enable_fake_quant()
            quantizer.disable_observer()
        recipe.batches, recipe.nbytes = [], 0

    def _in_floats(self, x: Tensor) -> Tensor:
        readers = equalizing.readers_of(self.stages)

        def rounded(quantizer: Any, y: Tensor) -> tuple[Tensor, Any]:
            if quantizer is None:
                return y, None
            y = equalizing.rounded(quantizer, readers[quantizer], y)
            return y, None if is_switched_off(quantizer) else quantizer

        def step(stage: Stage, inputs: list[tuple[Tensor, Any]]) -> tuple[Tensor, Any]:
            values, quantizers = zip(*inputs, strict=True)
            if stage.moves_codes:
                return stage(*values), quantizers[0]
            if isinstance(stage, Accumulating) and quantizers[0] is not None:
                size = step_in_use(quantizers[0]).abs()
                return rounded(stage.quantizer, stage(*values, step=size))
            return rounded(stage.quantizer, stage(*values))

        return walk(self.stages, [rounded(self.quantizer, x)], [len(self.stages)], step)[0][0]

    @torch.no_grad()
    def _in_codes(self, x: Tensor) -> tuple[Tensor, Table]:
        tables = tables_of(self)
        outputs = dict(zip(self.stages, tables[1:], strict=True))

        def step(stage: Stage, codes: list[Tensor]) -> Tensor:
            return stage.exact(codes, [tables[i] for i in stage.inputs], outputs[stage])

        with torch.autocast(x.device.type, enabled=False):
            codes = encode_input(x, tables[0]).to(float64_home(x.device))
            return walk(self.stages, [codes], [len(self.stages)], step)[0].to(x.device), tables[-1]


def tables_of(model: PreparedModel) -> list[Table]:
    """Those of the input, and of each stage's output."""
    tables = [Table.of(*model.quantizer.calculate_levels())]
    for stage in model.stages:
        if stage.moves_codes:
            tables.append(tables[stage.inputs[0]])
        else:
            with naming(stage.name):
                tables.append(Table.of(*stage.quantizer.calculate_levels()))
    return tables


def require_rounding(model: PreparedModel) -> None:
    if _is_calibrating(model):
        raise ValueError("the model is still calibrating: call its freeze(), or integer.convert")
    if any(map(is_switched_off, _quantizers(model))):
        raise ValueError("some fake quantization is disabled, and an integer model has no floats")


def require_settled(model: PreparedModel) -> None:
    if any(map(qat.is_calibrating, _quantizers(model, weights=False))):
        raise ValueError(
            "the model has taken no step in train(), so each batch still moves its levels. Train "
            "it, or use integer.prepare, which is for calibration."
        )


def _is_calibrating(model: PreparedModel) -> bool:
    return model._recipe is not None and is_switched_off(model.quantizer)


def _quantizers(model: PreparedModel, weights: bool = True) -> list[Any]:
    found = [module.quantizer for module in (model, *model.stages)]
    found += [s.weight_quantizer for s in model.stages if weights and isinstance(s, Product)]
    return [quantizer for quantizer in found if quantizer is not None]

"""The prepared model: floats in training, and the chip's very codes in `eval()`."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from nuq_observers import qat
from nuq_observers._support import ao, ranks
from nuq_observers._support.devices import float64_home
from nuq_observers.calibrate.pipeline import quantize_model
from nuq_observers.integer import biases, equalizing
from nuq_observers.integer.operators import Shape
from nuq_observers.integer.stages import Accumulating, Move, Product, Stage
from nuq_observers.integer.stages.base import units_of
from nuq_observers.integer.stages.network import Network
from nuq_observers.integer.tables import (
    Table,
    check_batches,
    encode_input,
    one_or_all,
    step_in_use,
    until_refit,
)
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
        self.batches: list[list[Tensor]] = []
        self.nbytes = 0

    def keep(self, inputs: Sequence[Tensor]) -> None:
        had_room = self.nbytes <= _KEPT_BYTES
        self.nbytes += sum(x.nbytes for x in inputs)
        if self.nbytes <= _KEPT_BYTES or not self.batches:
            self.batches.append([x.detach().to("cpu", copy=True) for x in inputs])
        elif had_room:
            message = f"the weights are fitted to the first {len(self.batches)} batches, or 1 GiB."
            warnings.warn(message, stacklevel=2)


Recipe = Calibration  # Its name in pickles of release 0.2.


class PreparedModel(ConvertsElsewhere, nn.Module):
    """What `prepare` and `prepare_qat` return. It takes and returns floats, as the model did."""

    def __init__(
        self,
        shapes: Sequence[Shape],
        quantizers: Sequence[nn.Module],
        network: Network,
        layout: Any,
        recipe: Any,
    ) -> None:
        super().__init__()
        self.input_shape, self._recipe = one_or_all(shapes), recipe
        self._outputs, self._layout = network.outputs, layout
        self.quantizer: Any = quantizers[0]
        self.other_quantizers: Any = nn.ModuleList(quantizers[1:])
        self.stages: Any = nn.ModuleList(network.stages)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_outputs" not in state:  # Release 0.2 had one input and one output.
            self._outputs, self._layout = (len(self.stages),), 0
            self.other_quantizers = nn.ModuleList()

    def forward(self, x: Tensor, *others: Tensor) -> Any:
        check_batches(inputs := [x, *others], shapes_of(self))
        if _is_calibrating(self):
            self._recipe.keep(inputs)
        quantizers = _quantizers(self)
        if self.training or not quantizers or any(map(is_switched_off, quantizers)):
            ys = self._in_floats(inputs)
        else:
            needs_floats = torch.is_grad_enabled() or any(map(qat.is_calibrating, quantizers))
            floats = self._in_floats(inputs) if needs_floats else None
            ys = [table.decode(codes).to(x.dtype) for codes, table in self._in_codes(inputs)]
            if floats is not None:
                ys = [y + (own - own.detach()) for y, own in zip(ys, floats, strict=True)]
        return pytree.tree_map(ys.__getitem__, self._layout)

    def codes(self, x: Tensor, *others: Tensor) -> Any:
        """The output's codes in `eval()`, or a flat tuple of them, as the converted model gives."""
        check_batches(inputs := [x, *others], shapes_of(self))
        require_rounding(self)
        return one_or_all(codes for codes, _ in self._in_codes(inputs))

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
            module.sources = {}
        plain.other_quantizers = nn.ModuleList([None] * len(self.other_quantizers))  # type: ignore[list-item]
        paths, sites = {}, {}
        for index, own in recipe.qconfigs.items():
            name, stage = f"stages.{index}.layer", self.stages[index]
            activation = functools.partial(equalizing.pinned, own.activation, stage)
            paths[name] = ao.QConfig(activation=activation, weight=own.weight)
            sites[Site(name, "weight")] = stage.weight_quantizer
            # It stands in for the quantizer of the layer's input, which other layers may share.
            sites[Site(name, INPUT)] = config.build(activation, "activation", name, qat=True)
        if paths:
            options = {"error_feedback": recipe.error_feedback, "progress": progress}
            packed = quantize_model(plain, Rules(paths=paths), recipe.batches, **options)
            inputs = biases.sample(self, recipe.batches)
            with ranks.among_replicas(self):
                means = biases.means(plain, inputs)
            warm_start.fill(plain, warm_start.plan(packed, plain, sites))
        for quantizer in _quantizers(self):
            quantizer.enable_fake_quant()
            quantizer.disable_observer()
        if paths:
            with ranks.among_replicas(self):
                biases.correct(self, inputs, means)
        recipe.batches, recipe.nbytes = [], 0

    def _in_floats(self, inputs: list[Tensor]) -> list[Tensor]:
        network, readers = network_of(self), equalizing.readers_of(self.stages)
        numbers, padded = {stage: tensor for tensor, stage in network.numbered()}, _padded(network)

        def rounded(
            tensor: int, quantizer: Any, x: Tensor, stage: Any = None
        ) -> tuple[Tensor, Any]:
            if quantizer is None:
                return x, None
            y = equalizing.rounded(quantizer, readers[quantizer], x, stage.parts if stage else ())
            if is_switched_off(quantizer):
                return y, None
            if (tensor in padded or (stage is not None and stage.has_table)) and x.numel():
                with torch.no_grad():
                    table, units = _last_table(self, tensor), units_of(quantizer)
                    exact = table.decode(table.encode(x if units is None else units.apply(x)))
                y = exact.to(y.dtype) + (y - y.detach())
            return y, quantizer

        def step(stage: Stage, given: list[tuple[Tensor, Any]]) -> tuple[Tensor, Any]:
            values, quantizers = zip(*given, strict=True)
            if stage.moves_codes:
                return stage(*values), quantizers[0]
            if isinstance(stage, Accumulating) and quantizers[0] is not None:
                y = stage(*values, step=step_in_use(quantizers[0]).abs())
            else:
                y = stage(*values)
            return rounded(numbers[stage], stage.quantizer, y, stage)

        first = list(map(rounded, range(len(inputs)), input_quantizers(self), inputs))
        return [y for y, _ in network.walk(first, step)]

    @torch.no_grad()
    def _in_codes(self, inputs: list[Tensor]) -> list[tuple[Tensor, Table]]:
        network, tables, device = network_of(self), tables_of(self), inputs[0].device
        results = {stage: tables[tensor] for tensor, stage in network.numbered()}

        def step(stage: Stage, codes: list[Tensor]) -> Tensor:
            return stage.exact(codes, [tables[i] for i in stage.inputs], results[stage])

        with torch.autocast(device.type, enabled=False):
            first = [own.to(float64_home(device)) for own in map(encode_input, inputs, tables)]
            pairs = zip(network.walk(first, step), network.outputs, strict=True)
        return [(codes.to(device), tables[tensor]) for codes, tensor in pairs]


def network_of(model: PreparedModel) -> Network:
    return Network(1 + len(model.other_quantizers), list(model.stages), model._outputs)


def shapes_of(model: PreparedModel) -> Any:
    return model.input_shape if len(model.other_quantizers) else [model.input_shape]


def input_quantizers(model: PreparedModel) -> list[Any]:
    return [model.quantizer, *model.other_quantizers]


def tables_of(model: PreparedModel) -> list[Table]:
    """Those of the inputs, and of each stage's output."""
    table = _tables(model, qat.grid_of)
    return list(map(table, range(len(network_of(model).owners()))))


def _last_table(model: PreparedModel, tensor: int) -> Table:
    """That of the last call. Unless scales are learned, it holds until a refit at or before it."""
    every = input_quantizers(model) + [stage.quantizer for stage in model.stages]
    before = [quantizer for quantizer in every[: tensor + 1] if quantizer is not None]
    work_out = functools.partial(_tables(model, qat.last_grid), tensor)
    if any(quantizer.log_gain is not None for quantizer in before):
        return work_out()
    return until_refit(before, "table", work_out)


def _tables(model: PreparedModel, grid_of: Callable[[Any], Any]) -> Callable[[int], Table]:
    """Gives each tensor's. That is its quantizer's, unless padding or the stage needs others."""
    network = network_of(model)
    padded = _padded(network)

    @functools.cache
    def table(tensor: int) -> Table:
        if (stage := network.stage_of(tensor)) is None:
            own = Table.of(*grid_of(input_quantizers(model)[tensor])[:2])
        elif stage.moves_codes:
            return table(stage.inputs[0])
        else:
            with naming(stage.name):
                own = Table.of(*grid_of(stage.quantizer)[:2])
            own = stage.table(list(map(table, stage.inputs)), own) if stage.has_table else own
        return own.with_zero() if tensor in padded else own

    return table


def _padded(network: Network) -> set[int]:
    owners = network.owners()
    return {owners[t] for t, stage in network.numbered() if isinstance(stage, Move) and stage.pads}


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
    found = input_quantizers(model) + [stage.quantizer for stage in model.stages]
    found += [s.weight_quantizer for s in model.stages if weights and isinstance(s, Product)]
    return [quantizer for quantizer in found if quantizer is not None]

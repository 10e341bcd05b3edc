"""Post-training quantization in one call.

The driver yields each layer's inputs, the solver turns them into codes, and a sink takes those.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Iterable, Sized
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from nuq_observers._support import checks, memory, ranks
from nuq_observers._support.tracing import statistics_mode
from nuq_observers.calibrate import ahead, curvature, driver, reconstruction, refitting
from nuq_observers.calibrate.outputs import NoGradientError
from nuq_observers.calibrate.recipe import KEYWORDS, Recipe
from nuq_observers.calibrate.solver import Solver
from nuq_observers.calibrate.survey import Survey
from nuq_observers.fit import narrow
from nuq_observers.model import config, norms, products, sites
from nuq_observers.model.batches import Numbered, is_text
from nuq_observers.model.conversion import (
    folded_units,
    packed_layers,
    plan_activations,
    plan_biases,
)
from nuq_observers.model.plan import LayerPlan, Plan, naming
from nuq_observers.model.preparation import require_float_model
from nuq_observers.model.rules import Rules
from nuq_observers.model.shelf import Shelf
from nuq_observers.model.workspace import Workspace
from nuq_observers.nn import ActivationQuantizer
from nuq_observers.nn.fused import refuse_stock_attention
from nuq_observers.nn.history import COLUMN_SCALES, GPTQ, OUTPUT_AWARE, ROTATION
from nuq_observers.nn.kinds import kind_of
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.nn.replicas import Model, unwrapped

_REACH = 16  # Batches without a length may be endless, so this many are read for each that fits.
_MOST_NARROW_BITS = 6  # Finer codes would see the rounding to bfloat16.


def quantize_model(
    model: Model,
    qconfig: Any,
    calibration: Iterable[Any] | None = None,
    *,
    skip: Iterable[str] = (),
    error_feedback: bool = True,
    inplace: bool = False,
    rotate: bool = False,
    memory_budget: int | None = None,
    progress: bool = True,
    device: torch.device | str | None = None,
    column_scales: bool = False,
    output_aware: bool = False,
    recipe: str | None = None,
) -> Model:
    """Post-training quantization in one call: prepares, calibrates in `eval()`, and converts.

    On an error the model is unchanged. A model that accelerate has offloaded is read one block at a
    time, and the result is in memory.

    Args:
        model: a float model.
        qconfig: a QConfig, or a QConfigMapping for different settings in different layers.
        calibration: batches. Each is a tensor, a tuple of arguments or a dict of keywords. Weights
            can be quantized without batches, but are far more accurate with them. Tokens whose
            `attention_mask` is zero are left out.
        skip: names and globs of modules that stay float, with all that they contain.
        error_feedback: rounds Linear layers, convolutions and experts by GPTQ, if there are
            batches. The other weights of a layer then make up for each rounding error, and for the
            errors of earlier layers.
        inplace: changes `model` itself, and not a copy.
        rotate: stores a Hadamard rotation of each Linear's weight, and rotates its input to match.
            This is more accurate, and a little slower. It needs GPTQ, and spares pruned weights.
        memory_budget: the bytes that GPTQ may use for one layer's Hessian and the batches'
            activations. Batches that do not fit are left out of GPTQ, with a warning. None is three
            quarters of the free memory.
        progress: shows progress bars.
        device: does the work on this device, one block at a time. The result is on the model's own
            device.
        column_scales: gives each input column of a Linear a 16-bit scale too.
        output_aware: lets the output channels of a layer make up for each other's errors, by their
            effect on the model's output. It needs GPTQ and a backward pass.
        recipe: "best" turns on each of `rotate`, `column_scales` and `output_aware` that applies.
            With quantized activations it then trains each layer block towards the float one.
            `report` tells which steps ran, and why the others did not.
    """
    require_float_model(model)
    plain, rules = unwrapped(model), Rules.of(qconfig, skip)
    steps: Any = {"rotate": rotate, "column_scales": column_scales, "output_aware": output_aware}
    has_data = calibration is not None
    resolved = Recipe.resolve(recipe, has_data=has_data, error_feedback=error_feedback, **steps)
    job = Job(rules, resolved, memory_budget, progress, device)
    result = job.run(plain, calibration, inplace)
    return model if inplace else result


class Sink:
    """Takes layers as they are packed. This one keeps them in memory.

    Attributes:
        layers: those that are done. Where they are kept elsewhere, their weights have no values.
    """

    def __init__(self) -> None:
        self.layers: dict[str, dict[str, PackedWeight]] = {}

    def begin(self, prepared: nn.Module, chosen: dict[str, Any], batches: int) -> None:
        """Comes first, with each layer's QConfig and the number of batches that GPTQ will use."""

    def put(self, name: str, weights: dict[str, PackedWeight]) -> None:
        """The weights keep their values at least until the next call."""
        self.layers[name] = weights

    def read(self, name: str) -> dict[str, PackedWeight]:
        return self.layers[name]


@dataclasses.dataclass
class Job:
    """Rules, a recipe, and what the work may use, as for `quantize_model`.

    Attributes:
        scratch: the folder for what exceeds the memory. None is the temporary one.
    """

    rules: Rules
    recipe: Recipe
    memory_budget: int | None = None
    progress: bool = True
    device: Any = None
    scratch: Path | None = None

    def __post_init__(self) -> None:
        if self.memory_budget is not None:
            checks.integer("memory_budget", self.memory_budget, 1)
        if self.device is not None:
            self.device = checks.device(self.device)

    def plan(
        self, model: nn.Module, batches: Iterable[Any] | None, sink: Sink | None = None
    ) -> Plan:
        with statistics_mode(), ranks.among_replicas(model):
            return _Run(self, model, sink or Sink()).plan(batches)

    def run(self, model: Model, batches: Iterable[Any] | None, inplace: bool = False) -> Model:
        with statistics_mode(), ranks.among_replicas(model):
            plan = (run := _Run(self, model, Sink())).plan(batches)
            if not (self.recipe.reconstructs and plan.activations):
                return plan.applied(model, inplace)
            result = plan.applied(model, False)
            reconstruction.reconstruct(result, run.space, run.kept, self.progress)
            if not inplace:
                return result
            reconstruction.copy_results(result, plan.applied(model, True))  # Nothing can fail now.
            return model


class _Run:
    def __init__(self, job: Job, model: nn.Module, sink: Sink) -> None:
        self.job, self.recipe, self.sink = job, job.recipe, sink
        refuse_stock_attention(model)
        self.space = Workspace(model, job.device)
        self.prepared, self.chosen = self.space.prepared(job.rules)
        self.layers = sites.weights_by_layer(sites.of_layers(self.prepared, self.chosen))
        self.is_quiet = not job.progress
        self.no_gptq: dict[str, str] = {}
        self.kept: list[Numbered] = []  # The batches that fit in memory.

    def plan(self, batches: Iterable[Any] | None) -> Plan:
        space, sink = self.space, self.sink
        if batches is None:
            sink.begin(self.prepared, self.chosen, 0)
        else:
            self._calibrate(batches)
        self._require(ROTATION, "a Linear of even width that gets GPTQ, and is not pruned")
        plan = Plan(operands=products.require_found(self.prepared))
        plan.activations = self._activations
        units = folded_units(self.prepared, plan, self.layers)
        rest = [path for path in self.layers if path not in sink.layers]
        scales_columns = COLUMN_SCALES in self.recipe.steps
        layers = packed_layers(
            self.prepared, self.layers, rest, space.weights, units, scales_columns
        )
        for path, planned in self._bar(layers, "Quantizing", len(self.layers), len(sink.layers)):
            self._put(path, planned.weights)
        self._require(COLUMN_SCALES, "a Linear whose weight has one of our observers")
        plan.layers = {path: LayerPlan(sink.layers[path]) for path in self.layers}
        plan_biases(self.prepared, plan, space.weights, sink.read)
        if not plan.layers and not plan.activations:
            raise ValueError("the model has nothing to quantize: check its qconfig")
        if space.streams:
            plan.place_activations(self.prepared, space.weights.home)
        return plan

    @functools.cached_property
    def _activations(self) -> dict[sites.Site, ActivationQuantizer]:
        """Once all batches have passed."""
        return plan_activations(self.prepared)

    def _calibrate(self, data: Iterable[Any]) -> None:
        space, prepared = self.space, self.prepared
        batches = space.batches(data)
        if (first := next(batches, None)) is None:
            raise ValueError("the calibration data is all padding: its attention_mask is zero")
        batches, survey = itertools.chain([first], batches), None
        if GPTQ in self.recipe.steps:
            budget = self.job.memory_budget or memory.default_budget(space.device)
            survey = Survey(
                space, prepared, list(filter(self._is_ours, self.layers)), first, budget
            )
            space.trim = memory.Trimmer(budget // 16)
        # Otherwise GPTQ measures all that the layers need.
        observes = any(map(config.observer_of, prepared.modules())) or products.is_prepared(
            prepared
        )
        observes = observes or survey is None or bool(survey.left_out)
        count = len(data) if isinstance(data, list | tuple) else None
        with tqdm(
            None, "Calibrating", count, unit="batch", disable=self.is_quiet or not observes
        ) as bar:
            numbers = set()  # Without its padding, a batch may be several.

            def observe(batch: Numbered) -> None:
                if observes:
                    space.run(prepared, batch)
                    numbers.add(batch[0])
                    bar.update(len(numbers) - bar.n)

            if survey is not None and (survey.order() or survey.ahead):
                reach = math.inf if observes or isinstance(data, Sized) else _REACH
                self.kept = survey.admit(batches, observe, reach)
            self.sink.begin(prepared, self.chosen, len(self.kept))
            for batch in itertools.chain(self.kept, batches if observes else ()):
                observe(batch)
        if survey is not None:
            # A job that resumes with all its layers done still has to refit their inputs.
            is_done = self.sink.layers.keys() >= {*survey.order(), *survey.ahead}
            if self.kept and (self._activations or not is_done):
                self._solve(survey, self.kept)
            self.no_gptq = survey.without_gptq(self.sink.layers.keys() - self.no_gptq.keys())

    def _solve(self, survey: Survey, batches: list[Numbered]) -> None:
        space, source, order = self.space, self.space.weights, survey.order()
        activations: Any = {site.path: own for site, own in self._activations.items()}
        may_narrow = self._may_narrow(order) and survey.bears_narrow_products(batches[0])
        if all(ranks.gather("the precision", may_narrow)):
            space.dtype = narrow.NARROW
        curvatures = self._curvatures(survey, batches)
        if self.recipe.reconstructs and activations and curvatures:
            batches = reconstruction.for_gptq(batches)
        products.lay_out(space.model, products.require_found(self.prepared))
        gains = norms.gains(space.model)
        solver = Solver(self.recipe, curvatures, gains, space.dtype, is_text(batches[0]))

        self._solve_ahead(survey, batches, solver, activations)

        def refit(name: str, seen: list[Tensor]) -> None:
            layer = self.prepared.get_submodule(name)
            of_weight: Any = config.observer_of(self.chosen[name].weight())
            with naming(name), statistics_mode():
                refitting.refit(layer, of_weight.bits, activations[name], seen, source)

        known = refit, set(survey.ahead), self.sink.read
        with contextlib.closing(driver.stops(space, activations, order, batches, *known)) as stops:
            for stop in self._bar(stops, "GPTQ", len(order)):
                if stop.name in self.sink.layers:
                    stop.packed = self.sink.read(stop.name)
                    solver.forget()
                    continue
                parameters = sites.layer_weights(stop.name, self.prepared.get_submodule(stop.name))
                own = {key: source.fetch(parameter) for key, parameter in parameters.items()}
                device = next(iter(own.values())).device.type
                with naming(stop.name), statistics_mode(), torch.autocast(device, enabled=False):
                    stop.packed = solver.solve(stop, own, self.chosen[stop.name].weight)
                del own
                space.trim()
                home = {key: source.home(parameter) for key, parameter in parameters.items()}
                self._put(stop.name, {key: w.to(home[key]) for key, w in stop.packed.items()})

    def _solve_ahead(
        self, survey: Survey, batches: list[Numbered], solver: Solver, activations: dict[str, Any]
    ) -> None:
        source = self.space.weights
        layers = {name: self.layers[name] for name in survey.ahead if name not in self.sink.layers}
        units: Any = {name: driver.units_of(activations.get(name)) for name in layers}
        room = max(survey.budget - survey.held, 0)
        for name, packed in ahead.solved(self.space, layers, units, batches, solver, room):
            if any(GPTQ not in weight.history.steps for weight in packed.values()):
                self.no_gptq[name] = survey.unreached(name)
            layer = self.prepared.get_submodule(name)
            self._put(name, {k: w.to(source.home(getattr(layer, k))) for k, w in packed.items()})

    def _may_narrow(self, names: list[str]) -> bool:
        """Whether nearly all the work is in large Linear layers with coarse codes."""
        total = gaining = 0
        for name in names:
            layer = self.prepared.get_submodule(name)
            size = sum(weight.numel() for weight in sites.layer_weights(name, layer).values())
            observer: Any = config.observer_of(self.chosen[name].weight())
            is_dense = kind_of(layer).is_dense or kind_of(layer).is_stack
            total += size
            gaining += size * (
                is_dense and narrow.pays(size) and observer.bits <= _MOST_NARROW_BITS
            )
        return not self._activations and 4 * gaining > 3 * total

    def _curvatures(self, survey: Survey, batches: list[Numbered]) -> dict[str, Any]:
        """An embedding's is its Hessian, so it needs one whatever the recipe."""
        is_aware = OUTPUT_AWARE in self.recipe.steps
        names = [n for n in (*survey.order(), *survey.ahead) if n not in self.sink.layers]
        if not (names := [name for name in names if is_aware or self._is_table(name)]):
            return {}
        shelf = Shelf(survey.budget - survey.held, self.job.scratch)
        rooms = shelf, survey.spare_in_backward()
        try:
            return curvature.measure(self.space, names, batches, self.job.progress, *rooms)
        except NoGradientError as error:
            if OUTPUT_AWARE in self.recipe.required:
                raise
            if is_aware:
                self.recipe = self.recipe.without(OUTPUT_AWARE, str(error))
                warnings.warn(f"the recipe does without output_aware: {error}", stacklevel=2)
            return {}

    def _is_ours(self, path: str) -> bool:
        return config.observer_of(self.chosen[path].weight()) is not None

    @functools.cached_property
    def _tables(self) -> set[int]:
        layers: Any = map(self.prepared.get_submodule, self.layers)
        return {id(layer.weight) for layer in layers if kind_of(layer).looks_up}

    def _is_table(self, path: str) -> bool:
        """Whether its weight is that of an embedding which is quantized."""
        return id(getattr(self.prepared.get_submodule(path), "weight", None)) in self._tables

    def _put(self, path: str, weights: dict[str, PackedWeight]) -> None:
        facts = self._is_ours(path), self.no_gptq.get(path, ""), self._is_table(path)
        for weight in weights.values():
            self.recipe.explain(self.prepared.get_submodule(path), weight, *facts)
        self.sink.put(path, weights)

    def _require(self, step: str, need: str) -> None:
        packed = (weight for own in self.sink.layers.values() for weight in own.values())
        if step in self.recipe.required and not any(step in w.history.steps for w in packed):
            raise ValueError(f"{KEYWORDS[step]}=True needs {need}")

    def _bar(self, layers: Iterable[Any], title: str, count: int, done: int = 0) -> Any:
        return tqdm(layers, title, count, initial=done, unit="layer", disable=self.is_quiet)

"""Post-training quantization in one call.

The driver yields each layer's inputs, the solver turns them into codes, and a sink takes those.
"""

import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from nuq_observers import _checks
from nuq_observers.flows import config, curvature, driver, memory
from nuq_observers.flows.batches import Numbered
from nuq_observers.flows.conversion import plan_activations, plan_conversion
from nuq_observers.flows.outputs import NoGradientError
from nuq_observers.flows.plan import Plan, Sink, naming
from nuq_observers.flows.preparation import require_float_model
from nuq_observers.flows.selection import layer_weights
from nuq_observers.flows.solver import Solver
from nuq_observers.flows.survey import Survey
from nuq_observers.flows.workspace import Workspace
from nuq_observers.nn.replicas import Model, unwrapped
from nuq_observers.observers.modes import statistics_mode

RECIPES = None, "best"
_NO_BACKWARD_PASS = "a model that is read block by block has no backward pass"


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
            This is more accurate, and a little slower. It needs GPTQ.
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
    """
    require_float_model(model)
    options = Options(
        skip,
        error_feedback,
        rotate,
        memory_budget,
        progress,
        device,
        column_scales,
        output_aware,
        recipe,
    )
    plain = unwrapped(model)
    with statistics_mode():
        result = plan_quantization(plain, qconfig, calibration, options, Sink()).applied(
            plain, inplace
        )
    return model if inplace else result


@dataclasses.dataclass
class Options:
    """As for `quantize_model`."""

    skip: Iterable[str]
    error_feedback: bool
    rotate: bool
    memory_budget: int | None
    progress: bool
    device: Any
    column_scales: bool = False
    output_aware: bool = False
    recipe: str | None = None

    def rotates(self, weight: torch.Tensor) -> bool:
        """The recipe leaves a pruned weight its zeros."""
        return self.rotate or (self.recipe == "best" and bool((weight == 0).float().mean() < 0.01))

    @property
    def scales_columns(self) -> bool:
        return self.column_scales or self.recipe == "best"

    @property
    def measures_curvature(self) -> bool:
        return self.output_aware or self.recipe == "best"

    def __post_init__(self) -> None:
        for name in ("rotate", "column_scales", "output_aware"):
            _checks.flag(name, getattr(self, name))
        _checks.one_of("recipe", self.recipe, RECIPES)
        if self.memory_budget is not None:
            _checks.integer("memory_budget", self.memory_budget, 1)
        if self.device is not None:
            self.device = _checks.device(self.device)


def plan_quantization(
    model: nn.Module, qconfig: Any, calibration: Iterable[Any] | None, options: Options, sink: Sink
) -> Plan:
    for name in ("rotate", "output_aware"):
        if getattr(options, name) and (calibration is None or not options.error_feedback):
            raise ValueError(f"{name}=True needs calibration batches and error_feedback=True")
    space = Workspace(model, options.device)
    if options.output_aware and space.streams:
        raise ValueError(f"output_aware=True is not possible here: {_NO_BACKWARD_PASS}")
    prepared = space.prepared(qconfig, options.skip)
    if calibration is None:
        sink.begin(prepared, 0)
    else:
        _calibrate(space, prepared, calibration, options, sink)
    rotations = (w.rotation_width for own in sink.layers.values() for w in own.values())
    if options.rotate and max(rotations, default=1) == 1:
        raise ValueError("rotate=True needs a Linear of even width that gets GPTQ")
    plan = plan_conversion(prepared, options.progress, sink, space.weights, options.scales_columns)
    packed = [weight for own in sink.layers.values() for weight in own.values()]
    if options.column_scales and all(weight.column_scale is None for weight in packed):
        raise ValueError("column_scales=True needs a Linear whose weight has one of our observers")
    for name, (quantizer, _) in plan.activations.items() if space.streams else ():
        owner = prepared.get_submodule(name.rpartition(".")[0])
        quantizer.to(space.weights.home(next(owner.parameters())))
    return plan


def _calibrate(
    space: Workspace, prepared: nn.Module, calibration: Iterable[Any], options: Options, sink: Sink
) -> None:
    batches = space.batches(calibration)
    kept: list[Numbered] = []
    if (first := next(batches, None)) is None:
        raise ValueError("the calibration data is all padding: its attention_mask is zero")
    batches = itertools.chain([first], batches)
    survey = Survey(space, prepared, first) if options.error_feedback else None
    if survey is not None and survey.order():
        budget = options.memory_budget or memory.default_budget(space.device)
        space.trim = memory.Trimmer(budget // 16)
        kept, batches = survey.admit(
            batches, budget, options.measures_curvature and not space.streams
        )
    sink.begin(prepared, len(kept))
    # Otherwise GPTQ measures all that the layers need.
    if survey is None or survey.reused or any(map(config.observer_of, prepared.modules())):
        total = len(calibration) if isinstance(calibration, list | tuple) else None
        with tqdm(None, "Calibrating", total, unit="batch", disable=not options.progress) as bar:
            for batch in itertools.chain(kept, batches):
                space.run(prepared, batch)
                bar.update(batch[0] - bar.n)  # Without its padding, a batch may be several.
    if survey is not None:
        if kept and not sink.layers.keys() >= set(survey.order()):
            _feed_back(space, prepared, survey.order(), kept, options, sink)
        survey.warn_without_feedback(set(sink.layers))


def _feed_back(
    space: Workspace,
    prepared: nn.Module,
    order: list[str],
    batches: list[Numbered],
    options: Options,
    sink: Sink,
) -> None:
    activations: dict[str, nn.Module] = {
        name.rpartition(".")[0]: quantizer
        for name, (quantizer, _) in plan_activations(prepared).items()
    }
    curvatures = _curvatures(space, order, batches, options)
    solver = Solver(options.rotates, options.scales_columns, curvatures)
    source = space.weights
    with contextlib.closing(driver.stops(space, activations, order, batches)) as stops:
        bar = tqdm(stops, "GPTQ", len(order), unit="layer", disable=not options.progress)
        for stop in bar:
            if stop.name in sink.layers:
                stop.packed = sink.read(stop.name)
                solver.forget()
                continue
            layer: Any = prepared.get_submodule(stop.name)
            parameters = layer_weights(stop.name, layer)
            own = {key: source.fetch(parameter) for key, parameter in parameters.items()}
            device = next(iter(own.values())).device.type
            with naming(stop.name), statistics_mode(), torch.autocast(device, enabled=False):
                stop.packed = solver.solve(stop, own, layer.qconfig.weight)
            del own
            space.trim()
            home = {key: source.home(parameter) for key, parameter in parameters.items()}
            sink.put(stop.name, {key: w.to(home[key]) for key, w in stop.packed.items()})


def _curvatures(
    space: Workspace, order: list[str], batches: list[Numbered], options: Options
) -> dict[str, curvature.Curvature]:
    if not options.measures_curvature:
        return {}
    reason = _NO_BACKWARD_PASS
    if not space.streams:
        try:
            return curvature.measure(space, order, batches, options.progress)
        except NoGradientError as error:
            if options.output_aware:
                raise
            reason = str(error)
    warnings.warn(f"the recipe does without output_aware: {reason}", stacklevel=2)
    return {}

"""Writes a converted model as ONNX, and compares ONNX Runtime's outputs with the model's."""

import collections
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from nuq_observers._support import checks, extras
from nuq_observers.model.conversion import ConvertsElsewhere
from nuq_observers.nn import PackedLayer, forwards
from nuq_observers.nn.equalization import ACTIVATION
from nuq_observers.nn.hooks import activation_side
from nuq_observers.nn.kinds.linear import is_plain
from nuq_observers.nn.names import list_names
from nuq_observers.nn.packed import all_packed_weights, packed_weights, require_packed
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.nn.replicas import copy_sharing, unwrapped
from nuq_observers.storage import files
from nuq_observers.targets.onnx import marks
from nuq_observers.targets.onnx.products import NoOperator, Product, obstacles, product_for

_FAST_OBSERVER = (
    "with float input, a Linear is fast under "
    "nuq.FixedLevelsObserver.with_args(levels=torch.arange(-8.0, 8.0), group_size=32)"
)


def export_onnx(
    model: Any,
    args: tuple[Any, ...],
    path: str | os.PathLike[str],
    *,
    int8_activations: bool = False,
    verify: bool = True,
    **options: Any,
) -> float | None:
    """Exports as `torch.onnx.export` does, in a form that runtimes run fast.

    Convolutions and Linear layers with quantized inputs become products of integers, in standard
    operators. Other Linear layers go to ONNX Runtime's MatMulNBits or MatMulBnb4. No weight is
    rounded again. One warning names the layers that are left to run in float, and how to mend that.

    Args:
        model: a converted model, or an `IntegerModel`. That also rounds outputs and sums, and so
            runs fastest. Its only options are the names, `external_data` and `verbose`.
        args: example inputs.
        path: the file to write.
        int8_activations: lets MatMulNBits round its input to int8. That is faster, and it changes
            the model's outputs.
        verify: runs the file on `args` in ONNX Runtime, and prints how far it is from the model.
        **options: those of `torch.onnx.export`. The default `opset_version` is 21.

    Returns:
        The norm of that difference over the norm of the model's output, for the output where it is
        greatest. None if the file was not run.
    """
    checks.flag("int8_activations", int8_activations)
    checks.flag("verify", verify)
    target = files.check_target(path)
    if external_data := options.get("external_data", True):
        files.check_target(_weights_file(target))
    with extras.required("onnxscript", "onnx"):
        from onnxscript import ir

    if isinstance(model := unwrapped(model), ConvertsElsewhere):
        graph, in_float = _of_integer_model(model, options)
        args = pytree.tree_map_only(Tensor, Tensor.float, args)  # Its file takes float32.
    else:
        graph, in_float = _of_converted_model(model, args, int8_activations, options)
    with files.replacing_files(target.parent, [target.name]) as partial:
        # The graph names its file of weights, so both are written under their final names.
        staged = partial / target.name
        torch.onnx.ONNXProgram(graph, None).save(
            staged,
            include_initializers=options.get("export_params", True),
            keep_initializers_as_inputs=options.get("keep_initializers_as_inputs", False),
            external_data=external_data,
        )
        if _weights_file(staged).exists():
            _complete_weights(graph, ir.load(staged), _weights_file(staged))
        _warn_of_floats(in_float)
        difference = _difference(model, staged, args, options.get("kwargs")) if verify else None
    if difference is not None and options.get("verbose") is not False:
        print(f"ONNX Runtime's relative difference from the model: {difference:.2g}")
    return difference


def _of_integer_model(model: Any, options: dict[str, Any]) -> tuple[Any, dict[str, list[str]]]:
    from nuq_observers.integer.model import IntegerModel, graph_of
    from nuq_observers.integer.operators.base import end_names
    from nuq_observers.targets.onnx import chips

    if not isinstance(model, IntegerModel):
        raise TypeError("the model is only prepared: pass the result of nuq.integer.convert")
    if others := options.keys() - {"input_names", "output_names", "external_data", "verbose"}:
        raise TypeError(
            f"an integer model takes no {', '.join(sorted(others))}. Its file has opset 21, and "
            "takes batches of any size."
        )
    graph, names = graph_of(model), []
    for kind, count in (("input", len(graph.inputs)), ("output", len(graph.outputs))):
        names.append(options.get(f"{kind}_names") or end_names(kind, count))
        if len(names[-1]) != count:
            raise ValueError(f"{kind}_names must have {count} names, got {len(names[-1])}")
    return chips.lowered(graph, *names)


def _of_converted_model(
    model: nn.Module, args: Any, int8_activations: bool, options: dict[str, Any]
) -> tuple[Any, dict[str, list[str]]]:
    """The ONNX model, and the names of the layers that will run in float, by their reasons."""
    from nuq_observers.targets.onnx.lowering import Lowering
    from nuq_observers.targets.onnx.weights import NIBBLE_OPSET

    require_packed("model", model)
    if any(weight.codes.is_meta for weight in all_packed_weights(model)):
        raise ValueError("cannot export packed weights that are offloaded or on the meta device")
    if not options.get("dynamo", True):
        raise ValueError("export_onnx needs the default exporter, not dynamo=False")
    twin, modules = marks.marked(model)
    refusals = _use_operators(twin, int8_activations)
    options = {**options, "opset_version": options.get("opset_version") or NIBBLE_OPSET}
    program: Any = torch.onnx.export(twin, args, **options)
    reasons = {w: refusals.get(w, own) for w, own in Lowering(program.model, modules).run().items()}
    names = collections.defaultdict(list)
    for name, layer in _packed_layers(twin).items():
        own = (reason for w in packed_weights(layer).values() for reason in reasons.get(w, []))
        for reason in dict.fromkeys(own):
            names[reason].append(name)
    return program.model, names


class _ByOperator(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        out = self.get_submodule("product")(input, self.bias)
        return out.relu() if self.fused_relu else out


def _weights_file(graph: Path) -> Path:
    return graph.with_name(graph.name + ".data")


def _complete_weights(model: Any, saved: Any, weights: Path) -> None:
    """The exporter writes arrays with NumPy, which does not report the loss of its last buffer."""
    from onnxscript import ir

    with weights.open("rb+") as file:
        for stored, own in zip(saved.graphs(), model.graphs(), strict=True):
            for name, value in stored.initializers.items():
                if isinstance(place := value.const_value, ir.ExternalTensor):
                    data = own.initializers[name].const_value.tobytes()
                    file.seek(place.offset or 0)
                    if file.read(len(data)) != data:
                        file.seek(place.offset or 0)
                        file.write(data)


def _packed_layers(model: nn.Module) -> dict[str, PackedLayer]:
    return {name: m for name, m in model.named_modules() if isinstance(m, PackedLayer)}


def _use_operators(model: nn.Module, int8_activations: bool) -> dict[PackedWeight, list[str]]:
    """Gives ONNX Runtime's own operators to the Linear layers that cannot multiply integers.

    Returns why those with float input got none.
    """
    products: dict[PackedWeight, Product] = {}  # Tied layers share one.
    refusals = {}
    on_inputs = {getattr(m, ACTIVATION) for m in model.modules() if activation_side(m) == "input"}
    # Torch's flows put quantizers elsewhere, and only the graph tells which layers they feed.
    has_others = any(marks.has_one_grid(m) and m not in on_inputs for m in model.modules())
    for layer in _packed_layers(model).values():
        if not is_plain(type(layer).__bases__[-1]):  # The last base is the float class.
            continue
        weight = packed_weights(layer)["weight"]
        is_rounded = has_others or marks.has_one_grid(getattr(layer, ACTIVATION, None))
        if is_rounded and weight.dtype is torch.float32 and not obstacles(weight):
            continue
        try:
            if weight not in products:
                products[weight] = product_for(weight, int8_activations)
        except NoOperator as reason:
            if not is_rounded:
                refusals[weight] = [f"{reason}: {_FAST_OBSERVER}"]
        else:
            layer.add_module("product", products[weight])
            forwards.change_class(layer, type(type(layer).__name__, (_ByOperator, type(layer)), {}))
    return refusals


def _warn_of_floats(names: dict[str, list[str]]) -> None:
    if names:
        lines = "".join(f"\n- {list_names(own)}, because {why}." for why, own in names.items())
        warnings.warn(
            f"these layers will run in float, and no faster than before quantization:{lines}",
            stacklevel=3,
        )


def _difference(model: Any, path: Path, args: Any, kwargs: Any) -> float | None:
    args = (args,) if isinstance(args, Tensor) else args
    if kwargs is None and args and isinstance(args[-1], dict):  # As the exporter reads them.
        args, kwargs = args[:-1], args[-1]
    # A call may write to its arguments and to buffers.
    args, kwargs = pytree.tree_map_only(Tensor, torch.clone, (args, kwargs or {}))
    if isinstance(twin := model, nn.Module):
        twin = copy_sharing(model, [*all_packed_weights(model), *model.parameters()])
    try:
        with extras.required("onnxruntime", "onnx"):
            import onnxruntime
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        feed = zip(session.get_inputs(), _tensors((args, kwargs)), strict=True)
        actual = session.run(None, {own.name: x.numpy(force=True) for own, x in feed})
        with torch.no_grad():
            pairs = zip(actual, _tensors(twin(*args, **kwargs)), strict=True)
        errors = [_relative_error(torch.tensor(found), wanted.cpu()) for found, wanted in pairs]
    except Exception as error:  # ONNX Runtime's errors have no narrower base.
        warnings.warn(f"the file is written, but could not be verified: {error}", stacklevel=3)
        return None
    return float(torch.stack(errors).max())


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _relative_error(actual: Tensor, expected: Tensor) -> Tensor:
    """Equal infinities, as in masks, count for nothing."""
    error = (actual.double() - expected.double()).masked_fill(actual == expected, 0).norm()
    return error / expected.double().nan_to_num(0, 0, 0).norm() if error else error

"""Writes ONNX in which ONNX Runtime multiplies straight from the codes."""

import collections
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nuq_observers._support import checks, extras
from nuq_observers.nn import PackedLayer, forwards
from nuq_observers.nn.kinds.linear import is_plain
from nuq_observers.nn.names import list_names
from nuq_observers.nn.packed import all_packed_weights, packed_weights, require_packed
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.nn.replicas import copy_sharing, unwrapped
from nuq_observers.storage import files
from nuq_observers.targets.onnx_products import NoOperator, Product, product_for

_FAST_OBSERVER = "nuq.FixedLevelsObserver.with_args(levels=torch.arange(-8.0, 8.0), group_size=32)"


def export_onnx(
    model: nn.Module,
    args: tuple[Any, ...],
    path: str | os.PathLike[str],
    *,
    int8_activations: bool = False,
    **options: Any,
) -> None:
    """Exports as `torch.onnx.export` does, with ONNX Runtime's operators for packed Linear layers.

    Levels on an even grid go to MatMulNBits, and NF4 goes to MatMulBnb4. No weight is rounded
    again. Other packed layers are decoded on each run, and one warning names them.

    Args:
        model: a converted model.
        args: example inputs.
        path: the file to write.
        int8_activations: lets MatMulNBits round its input to int8. That is faster, and it changes
            the model's outputs.
        **options: those of `torch.onnx.export`.
    """
    require_packed("model", model)
    if any(weight.codes.is_meta for weight in all_packed_weights(model)):
        raise ValueError("cannot export packed weights that are offloaded or on the meta device")
    checks.flag("int8_activations", int8_activations)
    if not options.get("dynamo", True):
        raise ValueError("export_onnx needs the default exporter, not dynamo=False")
    target = files.check_target(path)
    if options.get("external_data", True):
        files.check_target(_weights_file(target))
    with extras.required("onnxscript", "onnx"):
        import onnxscript  # noqa: F401

    model = unwrapped(model)
    twin = copy_sharing(model, [*all_packed_weights(model), *model.parameters(), *model.buffers()])
    reasons = _use_operators(twin, int8_activations)
    with files.replacing_files(target.parent, [target.name]) as partial:
        # The graph names its file of weights, so both are written under their final names.
        staged = partial / target.name
        program = torch.onnx.export(twin, args, staged, **options)
        reasons |= _read_directly(twin, program, reasons)
        if reasons:
            warnings.warn(_decoding_warning(reasons), stacklevel=2)
        if _weights_file(staged).exists():
            _complete_weights(program, staged)


class _ByOperator(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        out = self.get_submodule("product")(input, self.bias)
        return out.relu() if self.fused_relu else out


def _weights_file(graph: Path) -> Path:
    return graph.with_name(graph.name + ".data")


def _complete_weights(program: Any, graph: Path) -> None:
    """The exporter writes arrays with NumPy, which does not report the loss of its last buffer."""
    from onnxscript import ir

    with _weights_file(graph).open("rb+") as file:
        for stored, own in zip(ir.load(graph).graphs(), program.model.graphs(), strict=True):
            for name, value in stored.initializers.items():
                if isinstance(place := value.const_value, ir.ExternalTensor):
                    data = own.initializers[name].const_value.tobytes()
                    file.seek(place.offset or 0)
                    if file.read(len(data)) != data:
                        file.seek(place.offset or 0)
                        file.write(data)


def _packed_layers(model: nn.Module) -> dict[str, PackedLayer]:
    return {name: m for name, m in model.named_modules() if isinstance(m, PackedLayer)}


def _use_operators(model: nn.Module, int8_activations: bool) -> dict[str, str]:
    """Changes the layers that have an operator. For each of the others it returns the reason."""
    products: dict[PackedWeight, Product] = {}  # Tied layers share one.
    reasons = {}
    for name, layer in _packed_layers(model).items():
        try:
            if not is_plain(type(layer).__bases__[-1]):  # The last base is the float class.
                raise NoOperator("only a plain Linear has an operator")
            weight = packed_weights(layer)["weight"]
            if weight not in products:
                products[weight] = product_for(weight, int8_activations)
        except NoOperator as reason:
            reasons[name] = str(reason)
        else:
            layer.add_module("product", products[weight])
            forwards.change_class(layer, type(type(layer).__name__, (_ByOperator, type(layer)), {}))
    return reasons


def _read_directly(model: nn.Module, program: Any, decoded: dict[str, str]) -> dict[str, str]:
    """The layers that have an operator, and whose weight the graph decodes all the same."""
    exported, layers = program.exported_program, _packed_layers(model)
    buffers = exported.graph_signature.inputs_to_buffers
    needed = set()  # A weight that was read only for its dtype or device reaches no output.
    for node in reversed(exported.graph.nodes):
        if node.op == "output" or node in needed:
            needed.update(node.all_input_nodes)
    used = [buffers[node.name] for node in needed if node.name in buffers]
    read = {model.get_submodule(name.rpartition(".")[0]) for name in used}
    read -= {weight for name in decoded for weight in packed_weights(layers[name]).values()}
    return {
        name: "the model reads the weight without calling its layer"
        for name, layer in layers.items()
        if read.intersection(packed_weights(layer).values())
    }


def _decoding_warning(reasons: dict[str, str]) -> str:
    names = collections.defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(name)
    parts = "; ".join(f"{list_names(own)}, because {reason}" for reason, own in names.items())
    return (
        f"these layers are decoded on each run: {parts}. A Linear gets a fast operator if it is "
        f"quantized with {_FAST_OBSERVER}."
    )

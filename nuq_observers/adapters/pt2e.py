"""Adapters for torchao: its flows on exported graphs, and its `quantize_`."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torchao.core.config import AOBaseConfig
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantizer import Quantizer
from torchao.quantization.transform_module import register_quantize_module_handler

from nuq_observers._support.pickling import PACKAGE, pickled
from nuq_observers._support.tracing import statistics_mode
from nuq_observers.adapters import binding, graphs, modes
from nuq_observers.calibrate.pipeline import quantize_model
from nuq_observers.model import config, weights
from nuq_observers.model.conversion import freeze
from nuq_observers.model.plan import naming
from nuq_observers.model.rules import Rules, is_qconfig
from nuq_observers.nn.layers import GraphWeight, WeightView
from nuq_observers.nn.names import warn_float
from nuq_observers.nn.packed import PackedLayer, pack_layer
from nuq_observers.observers.fitted import OptimalObserver
from nuq_observers.qat import FakeQuantize

# For each operator: which argument is the input, and which hold weights.
_OPERATORS = {
    **dict.fromkeys(["linear", "conv1d", "conv2d", "conv3d"], (0, (1,))),
    **dict.fromkeys(["conv_transpose1d", "conv_transpose2d", "conv_transpose3d"], (0, (1,))),
    **dict.fromkeys(["lstm", "gru", "rnn_tanh", "rnn_relu"], (0, (2,))),
    **dict.fromkeys(["lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"], (0, (2, 3))),
    "addmm": (1, (2,)),
}


class NonUniformQuantizer(Quantizer):
    """For `prepare_pt2e`, `prepare_qat_pt2e` and `convert_pt2e`.

    It quantizes the weight and the input of each linear, convolution and recurrent operator.

    Args:
        qconfig: from `nuq.qconfig`.
    """

    def __init__(self, qconfig: Any) -> None:
        super().__init__()
        if not is_qconfig(qconfig):
            raise TypeError(
                f"qconfig must be a QConfig, such as nuq.qconfig returns, got {qconfig!r}"
            )
        self.qconfig = qconfig

    def transform_for_annotation(self, model: fx.GraphModule) -> fx.GraphModule:
        # torchao's annotations can describe only uniform grids, so the nodes go in directly.
        uses = [use for node in model.graph.nodes for use in _uses(model, node)]
        quantized_by = {(user, source) for user, source, role in uses if role == "weight"}
        inserted: dict[tuple[fx.Node, int], fx.Node] = {}
        mode: tuple[Any, ...] = ()
        if uses and binding.is_preparing_qat():
            mode = modes.follow_mode(model), modes.is_training(model)
        for user, source, role in uses:
            constructor = getattr(self.qconfig, role)
            others = (other for other in source.users if other not in inserted.values())
            tied = role == "weight" and any((other, source) not in quantized_by for other in others)
            if tied or config.stays_float(constructor, role):
                continue
            groups = graphs.transposed_groups(user) if role == "weight" else 0
            if (source, groups) not in inserted:
                name = f"nuq_{role}_{len(inserted)}"
                label = str(source.target if role == "weight" else user)
                model.add_module(name, _Node(constructor, role, label, groups))
                with model.graph.inserting_before(user):
                    inserted[source, groups] = node = model.graph.call_module(name, (source, *mode))
                node.meta = {key: source.meta[key] for key in ("val",) if key in source.meta}
            user.replace_input_with(source, inserted[source, groups])
        if not inserted:
            raise ValueError("the graph has no linear, convolution or recurrent weight to quantize")
        if not config.stays_float(self.qconfig.weight, "weight"):
            reason = "they are tied to float layers, or no supported operator takes them directly"
            warn_float(graphs.float_matrices(model), reason)
        model.recompile()
        return model

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        return model

    def validate(self, model: fx.GraphModule) -> None:
        pass


def _uses(model: fx.GraphModule, node: Any) -> Iterator[tuple[fx.Node, fx.Node, str]]:
    """(the operator, one of its arguments, "weight" or "activation")."""
    name = getattr(getattr(node.target, "overloadpacket", None), "__name__", None)
    if name not in _OPERATORS:
        return
    position, weight_positions = _OPERATORS[name]
    given = (node.args[i] for i in weight_positions)
    listed = (w for own in given for w in (own if isinstance(own, list) else [own]))
    matrices = [w for w in listed if graphs.is_constant(w) and graphs.constant(model, w).dim() > 1]
    if matrices:
        yield node, node.args[position], "activation"
    yield from ((node, matrix, "weight") for matrix in matrices)


class _Node(nn.Module):
    """One of our quantizers in the graph. convert_pt2e calls its `convert`."""

    def __init__(self, constructor: Any, role: str, name: str, transposed_groups: int) -> None:
        super().__init__()
        self.constructor, self.role, self.name = constructor, role, name
        self.transposed_groups = transposed_groups
        qat = isinstance(constructor(), FakeQuantize) or binding.is_preparing_qat()
        self.activation_post_process: Any = config.build(constructor, role, name, qat)

    def forward(self, x: Tensor, training: bool | None = None, was_training: bool = True) -> Tensor:
        quantizer = self.activation_post_process
        if training is not None:  # A graph that was exported in eval() may train in that mode.
            training = training or (not was_training and torch.is_grad_enabled())
            if training != quantizer.training:
                quantizer.train(training)
        if self.role == "activation":
            return quantizer(x)
        if not isinstance(quantizer, FakeQuantize):
            return x  # It is fitted once, on conversion.
        view = WeightView(tuple(x.shape), self.transposed_groups)
        return view.from_matrix(quantizer(view.to_matrix(x)))

    def convert(self, model: fx.GraphModule, node: Any) -> None:
        quantizer = self.activation_post_process
        modes.end_training(model)
        node.args = node.args[:1]
        with statistics_mode(), naming(self.name):
            if config.is_switched_off(quantizer):
                warn_float([self.name], "their fake quantization is disabled")
                model.set_submodule(node.target, nn.Identity())
                return
            if self.role == "activation":
                model.set_submodule(node.target, freeze(quantizer))
                return
            source = GraphWeight(graphs.constant(model, node.args[0]), self.transposed_groups)
            weight = source.weight.detach()
            if isinstance(quantizer, FakeQuantize):
                packed = weights.pack_trained(source, "weight", weight, quantizer)
            else:
                packed = weights.pack_fitted(source, "weight", weight, self.constructor)
        pack_layer(source, {"weight": packed}, fused_relu=False)
        graphs.replace_with_source(model, node, source)


# torchao's base classes are unrelated to torch.ao's, and cannot be inherited beside them.
pt2e.ObserverBase.register(pickled(_Node, f"{PACKAGE}.pt2e"))
pt2e.FakeQuantizeBase.register(FakeQuantize)


@dataclasses.dataclass
class NonUniformWeightConfig(AOBaseConfig):
    """For ``torchao.quantization.quantize_``: packs weights, without calibration data.

    Args:
        bits: the width of a code.
        group_size: how many weights share a scale.
        observer: an observer class, or the result of its `with_args()`. It gets `bits` and
            `group_size`.
    """

    bits: int = 4
    group_size: int | None = 64
    observer: Any = OptimalObserver

    def __post_init__(self) -> None:
        self._qconfig()

    def _qconfig(self) -> Any:
        return config.qconfig(self.observer.with_args(bits=self.bits, group_size=self.group_size))


@register_quantize_module_handler(NonUniformWeightConfig)
def _quantize_layer(layer: nn.Module, options: NonUniformWeightConfig, **_: Any) -> nn.Module:
    if isinstance(layer, PackedLayer):  # It has two parents, and this is the second.
        return layer
    rules = Rules(paths={"": options._qconfig()})  # An Embedding must be named.
    return quantize_model(layer, rules, inplace=True, progress=False)

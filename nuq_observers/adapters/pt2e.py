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
from nuq_observers.adapters import binding, graph_channels, graph_products, graphs, modes
from nuq_observers.calibrate.pipeline import quantize_model
from nuq_observers.model import channels, config, weights
from nuq_observers.model.conversion import freeze
from nuq_observers.model.entries import require_used
from nuq_observers.model.plan import naming
from nuq_observers.model.rules import Place, Rules
from nuq_observers.nn.layers import GraphWeight, WeightView
from nuq_observers.nn.names import lineage, warn_float
from nuq_observers.nn.operands import OPERANDS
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
_COVERED = (
    "In an exported graph, entries for modules reach linear, convolution and recurrent operators, "
    "and entries for functions reach matmul and scaled_dot_product_attention."
)


class NonUniformQuantizer(Quantizer):
    """For `prepare_pt2e`, `prepare_qat_pt2e` and `convert_pt2e`.

    It quantizes the weight and the input of each linear, convolution and recurrent operator.

    Args:
        qconfig: from `nuq.qconfig`, or a QConfigMapping. That may name modules and their classes,
            and ask for `torch.matmul` and `scaled_dot_product_attention`.
    """

    def __init__(self, qconfig: Any) -> None:
        super().__init__()
        self.qconfig, self._rules = qconfig, Rules.of(qconfig)

    def transform_for_annotation(self, model: fx.GraphModule) -> fx.GraphModule:
        # torchao's annotations can describe only uniform grids, so the nodes go in directly.
        rules, is_qat = self._rules, binding.is_preparing_qat()
        places = _places(model, rules)
        uses = [use for node in model.graph.nodes for use in _uses(model, node)]
        used = rules.reaching(places[user] for user, _, _ in uses)
        chosen = {use: getattr(rules.at(places[use[0]]), use[2], None) for use in uses}
        found = graph_products.plan(model, model.graph, rules, places.__getitem__, used)
        modules = {
            path: False for place in places.values() for path in ("", *lineage(place.aliases[0]))
        }
        modules |= {path: True for use in uses for path in lineage(places[use[0]].aliases[0])}
        require_used(rules.entries, used, modules, _COVERED)
        quantized_by = {
            (user, source)
            for (user, source, role), constructor in chosen.items()
            if role == "weight" and not config.stays_float(constructor, role)
        }
        inputs = {user: graph_channels.of_product(model, user, "input") for user, _, _ in uses}
        inserted: dict[tuple[Any, ...], fx.Node] = {}
        mode: tuple[Any, ...] = ()
        products = {n: _Product(model, n, *own, is_qat) for n, own in found.items()}
        if (uses or products) and is_qat:
            mode = modes.follow_mode(model), modes.is_training(model)
        for node, product in products.items():
            model.add_module(graph_products.call_module(node), product)
            node.kwargs = {**node.kwargs, "mode": mode}
        for (user, source, role), constructor in chosen.items():
            others = (other for other in source.users if other not in inserted.values())
            tied = role == "weight" and any((other, source) not in quantized_by for other in others)
            if tied or config.stays_float(constructor, role):
                continue
            groups = graphs.transposed_groups(user) if role == "weight" else 0
            if (key := (source, groups, id(constructor))) not in inserted:
                name = f"nuq_{role}_{len(inserted)}"
                label = str(source.target if role == "weight" else user)
                model.add_module(name, new := _Node(constructor, role, label, groups))
                if role == "activation":
                    channels.expect(new.activation_post_process, inputs[user])
                with model.graph.inserting_before(user):
                    inserted[key] = node = model.graph.call_module(name, (source, *mode))
                node.meta = {key: source.meta[key] for key in ("val",) if key in source.meta}
            user.replace_input_with(source, inserted[key])
        if not inserted and not products:
            raise ValueError("the graph has no linear, convolution or recurrent weight to quantize")
        reason = "they are tied to float layers, or no supported operator takes them directly"
        owners = {n: Place([n.rpartition(".")[0]], []) for n in graphs.float_matrices(model)}
        wanted = {name: rules.at(place) for name, place in owners.items()}
        wanted |= {str(source.target): rules.at(places[user]) for user, source, _ in uses}
        asked = (
            n for n in owners if wanted[n] and not config.stays_float(wanted[n].weight, "weight")
        )
        warn_float(list(asked), reason)
        model.recompile()
        return model

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        return model

    def validate(self, model: fx.GraphModule) -> None:
        pass


def _places(model: fx.GraphModule, rules: Rules) -> dict[fx.Node, Place]:
    """An exported graph has only the names of the classes that each node comes from."""
    classes, pending = {}, [key for key in rules.operations if isinstance(key, type)]
    while pending:
        cls = pending.pop()
        classes[f"{cls.__module__}.{cls.__qualname__}"] = cls
        pending += type.__subclasses__(cls)
    places = {}
    for node in model.graph.nodes:
        stack = [*(node.meta.get("nn_module_stack") or {"": ("", "")}).values()][::-1]
        places[node] = Place([stack[0][0]], [classes[own] for _, own in stack if own in classes])
    return places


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


def _follow(module: nn.Module, training: bool | None = None, was_training: bool = True) -> None:
    if training is not None:  # A graph that was exported in eval() may train in that mode.
        training = training or (not was_training and torch.is_grad_enabled())
        if training != module.training:
            module.train(training)


class _Product(graph_products.Product):
    """convert_pt2e calls its `convert` too."""

    def forward(self, *args: Any, mode: tuple[Any, ...] = (), **kwargs: Any) -> Tensor:
        _follow(self, *mode)
        return super().forward(*args, **kwargs)

    def convert(self, model: fx.GraphModule, node: Any) -> None:
        modes.end_training(model)
        node.kwargs = {key: value for key, value in node.kwargs.items() if key != "mode"}
        for operand in self.get_submodule(OPERANDS).children():
            quantizer: Any = operand.activation_post_process
            with statistics_mode(), naming(self.name):
                is_off = config.is_switched_off(quantizer)
                operand.activation_post_process = nn.Identity() if is_off else freeze(quantizer)
        self.eval().__class__ = graph_products.Product  # type: ignore[assignment]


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
        _follow(quantizer, training, was_training)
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
pt2e.ObserverBase.register(pickled(_Product, f"{PACKAGE}.pt2e"))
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

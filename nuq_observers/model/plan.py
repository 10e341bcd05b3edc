"""What makes a model quantized, apart from the model.

Conversion and loading both draw up a plan first, which may fail, and then apply it, which cannot.
That is why an error leaves the caller's model as it was.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from nuq_observers._support import memory
from nuq_observers.model import products
from nuq_observers.model.config import is_quantizer
from nuq_observers.model.preparation import detach
from nuq_observers.model.sites import FORWARD, Site
from nuq_observers.nn import ActivationQuantizer, forwards, hooks, members, offload
from nuq_observers.nn.fused import become, fused_layer, is_stock_qat
from nuq_observers.nn.names import lineage
from nuq_observers.nn.packed import announce_change, pack_layer
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.nn.replicas import Model, copy_sharing
from nuq_observers.nn.rounding import WEIGHT_SUFFIX

SWITCHED_OFF = "_nuq_switched_off"  # It tells the report why a layer stayed float.


@dataclasses.dataclass
class LayerPlan:
    weights: dict[str, PackedWeight]
    fused_relu: bool = False
    bias: Tensor | None = None  # The new bias, where a BatchNorm is folded in.


@dataclasses.dataclass
class Plan:
    layers: dict[str, LayerPlan] = dataclasses.field(default_factory=dict)
    activations: dict[Site, ActivationQuantizer] = dataclasses.field(default_factory=dict)
    switched_off: list[str] = dataclasses.field(default_factory=list)  # These stay float.
    operands: products.Layout = dataclasses.field(default_factory=dict)

    def apply(self, model: nn.Module) -> None:
        called, packed = "weight" + WEIGHT_SUFFIX, set(map(model.get_submodule, self.layers))
        stock = [m for m in model.modules() if called in members.children(m) and is_stock_qat(m)]
        products.detach(model)
        detach(model)
        for layer in set(stock) - packed:  # It stays float, and its class calls the quantizer.
            layer.add_module(called, nn.Identity())
        for layer in map(model.get_submodule, self.switched_off):
            vars(layer)[SWITCHED_OFF] = True
        for name, planned in self.layers.items():
            layer = model.get_submodule(name)
            if (inner := fused_layer(layer)) is not None:
                become(layer, inner)
            if planned.bias is not None:
                members.children(layer).pop("bn", None)
                bias = nn.Parameter(planned.bias, planned.bias.requires_grad)
                members.parameters(layer)["bias"] = bias
            pack_layer(layer, planned.weights, planned.fused_relu)
        products.lay_out(model, self.operands)
        for site, quantizer in self.activations.items():
            if site.operation == FORWARD:
                hooks.attach_activation(model.get_submodule(site.path), quantizer, site.operand)
            else:
                model.get_submodule(site.path).add_module(site.child, quantizer)
        hooks.keep_tensors_dense(model)
        announce_change(model)

    def applied(self, model: Model, inplace: bool) -> Model:
        """The result has nothing offloaded."""
        if not inplace:  # Copying again afterwards means that the float weights are never copied.
            forwards.require_copyable(model, [*self.layers, *self.operands])
            shared = [*model.parameters(), *filter(is_quantizer, model.modules())]
            model = copy_sharing(model, shared)
        loaded = offload.load_rest(model, self.layers)
        self.apply(model)
        if loaded is None:
            return model if inplace else copy_sharing(model)
        offload.end(model, loaded)
        return model if inplace else copy_sharing(model, loaded.values())

    def place_activations(self, model: nn.Module, home: Callable[[Tensor], Any]) -> None:
        """Moves each quantizer to the `home` of the nearest parameter."""
        modules = dict(model.named_modules(remove_duplicate=False))
        for site, quantizer in self.activations.items():
            around = (modules[path] for path in (*lineage(site.path), "") if path in modules)
            if (near := next((p for m in around for p in m.parameters()), None)) is not None:
                quantizer.to(home(near))


@contextlib.contextmanager
def naming(layer: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError, ValueError) as error:
        memory.check_not_exhausted(error, f"layer {layer!r}")
        kind = next(k for k in (TypeError, ValueError, RuntimeError) if isinstance(error, k))
        raise kind(f"cannot convert layer {layer!r}: {error}") from error

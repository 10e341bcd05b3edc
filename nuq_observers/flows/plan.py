"""What makes a model quantized, apart from the model.

Conversion and loading both draw up a plan first, which may fail, and then apply it, which cannot.
That is why an error leaves the caller's model as it was.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

from torch import Tensor, nn

from nuq_observers.flows import older_state
from nuq_observers.flows.config import is_quantizer
from nuq_observers.flows.preparation import SELECTED, SELECTED_NAMES
from nuq_observers.nn import ActivationQuantizer, forwards, hooks, offload
from nuq_observers.nn.kinds import weight_names
from nuq_observers.nn.layers import float_class
from nuq_observers.nn.packed import pack_layer
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.nn.replicas import Model, copy_sharing
from nuq_observers.nn.rounding import WEIGHT_SUFFIX

SWITCHED_OFF = "_nuq_switched_off"  # It tells the report why a layer stayed float.
# Each is told of a model whose layers have just been packed or unpacked.
LISTENERS: list[Callable[[nn.Module], None]] = []


@dataclasses.dataclass
class LayerPlan:
    weights: dict[str, PackedWeight]
    fused_relu: bool = False
    bias: Tensor | None = None  # The new bias, where a BatchNorm is folded in.


class Sink:
    """Takes layers as they are packed. This one keeps them in memory.

    Attributes:
        layers: those that are done. Where they are kept elsewhere, their weights have no values.
    """

    def __init__(self) -> None:
        self.layers: dict[str, dict[str, PackedWeight]] = {}

    def begin(self, prepared: nn.Module, batches: int) -> None:
        """Comes before the first layer, with the number of batches that GPTQ will use."""

    def put(self, name: str, weights: dict[str, PackedWeight]) -> None:
        """The weights keep their values at least until the next call."""
        self.layers[name] = weights

    def read(self, name: str) -> dict[str, PackedWeight]:
        return self.layers[name]


@dataclasses.dataclass
class Plan:
    layers: dict[str, LayerPlan] = dataclasses.field(default_factory=dict)
    # By the quantizer's own name. The side is "input", "output", or None if its owner calls it.
    activations: dict[str, tuple[ActivationQuantizer, str | None]] = dataclasses.field(
        default_factory=dict
    )

    switched_off: list[str] = dataclasses.field(default_factory=list)  # These stay float.

    def apply(self, model: nn.Module) -> None:
        _strip(model)
        for layer in map(model.get_submodule, self.switched_off):
            vars(layer)[SWITCHED_OFF] = True
            if float_class(layer) is not type(layer):  # torch.ao's QAT classes call it.
                layer.add_module("weight" + WEIGHT_SUFFIX, nn.Identity())
        for name, planned in self.layers.items():
            layer = model.get_submodule(name)
            if (inner := fused_layer(layer)) is not None:
                _become(layer, inner)
            if planned.bias is not None:
                layer._modules.pop("bn", None)
                layer._parameters["bias"] = nn.Parameter(planned.bias, planned.bias.requires_grad)
            pack_layer(layer, planned.weights, planned.fused_relu)
        for name, (quantizer, side) in self.activations.items():
            owner, _, attribute = name.rpartition(".")
            if side is None:
                model.get_submodule(owner).add_module(attribute, quantizer)
            else:
                hooks.attach_activation(model.get_submodule(owner), quantizer, side)
        hooks.keep_tensors_dense(model)
        announce_change(model)

    def applied(self, model: Model, inplace: bool) -> Model:
        """The result has nothing offloaded."""
        if not inplace:  # Copying again afterwards means that the float weights are never copied.
            forwards.require_copyable(model, self.layers)
            shared = [*model.parameters(), *filter(is_quantizer, model.modules())]
            model = copy_sharing(model, shared)
        loaded = offload.load_rest(model, self.layers)
        self.apply(model)
        if loaded is None:
            return model if inplace else copy_sharing(model)
        offload.end(model, loaded)
        return model if inplace else copy_sharing(model, loaded.values())


@contextlib.contextmanager
def naming(layer: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError, ValueError) as error:
        kind = next(k for k in (TypeError, ValueError, RuntimeError) if isinstance(error, k))
        raise kind(f"cannot convert layer {layer!r}: {error}") from error


def fused_layer(module: nn.Module) -> nn.Module | None:
    """The Conv or Linear in one of the Sequentials that torch.ao's `fuse_modules` makes."""
    is_fused = isinstance(module, nn.Sequential) and type(module).__module__.startswith("torch.ao.")
    first = next(module.children(), None) if is_fused else None
    return first if first is not None and weight_names(first) else None


def _strip(module: nn.Module) -> None:
    """Removes what preparation added. A quantizer that its owner calls leaves an Identity."""
    removable = [key + WEIGHT_SUFFIX for key in weight_names(module)]
    if hasattr(module, SELECTED) or hooks.activation_side(module) is not None:
        removable.append(hooks.ACTIVATION)
    if not isinstance(module._modules.get(hooks.ACTIVATION), ActivationQuantizer):  # Done before.
        hooks.remove_hooks(module)
    module._modules.pop(hooks.INPUT_ENERGY, None)
    older_state.stop_accepting(module)
    for key in ("qconfig", SELECTED, SELECTED_NAMES):
        vars(module).pop(key, None)
    for name, child in list(module._modules.items()):
        if not is_quantizer(child):
            if child is not None:
                _strip(child)
        elif name in removable:
            del module._modules[name]
        else:
            module._modules[name] = nn.Identity()


def announce_change(model: nn.Module) -> None:
    for listener in LISTENERS:
        listener(model)


def _become(container: nn.Module, layer: nn.Module) -> None:
    """Makes a fused container into the layer in it. The container's names and hooks stay."""
    vars(container).update({key: value for key, value in vars(layer).items() if "hook" not in key})
    container.__class__ = type(layer)

"""Folds each BatchNorm into the layer before it."""

import collections
import functools
import gc
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from nuq_observers._support.devices import in_float64
from nuq_observers.model.batches import each_batch
from nuq_observers.model.norms import NORM, gain_and_shift, without_norm
from nuq_observers.model.optimizers import note_copy
from nuq_observers.model.preparation import require_float_model
from nuq_observers.model.watchers import unwatched
from nuq_observers.model.workspace import Workspace
from nuq_observers.nn import forwards, members
from nuq_observers.nn.kinds import convolution, kind_of, linear, weight_view
from nuq_observers.nn.layers import forward_owner
from nuq_observers.nn.names import aliases, list_names
from nuq_observers.nn.replicas import Model, copy_sharing


def fold_batch_norm(model: Model, example: Any, *, inplace: bool = False) -> Model:
    """Folds each BatchNorm of a float model into the convolution or Linear before it.

    An Identity takes the BatchNorm's place, so all names stay, and `load` accepts the unfolded
    model. A subclass that goes on through its children, as timm's do through their activation,
    leaves a Sequential of those. Any flow may follow. A BatchNorm that cannot be folded stays, with
    a warning.

    Args:
        model: a float model.
        example: one batch, as for `quantize_model`. It shows which layers feed only a BatchNorm.
        inplace: changes `model` itself, and not a copy.
    """
    require_float_model(model)
    pairs = _pairs(model, example)
    norms = {own[0]: own for module, own in aliases(model).items() if isinstance(module, NORM)}
    if left := [name for name in norms if name not in pairs]:
        warnings.warn(
            f"these BatchNorms stay: {list_names(left)}. Each must be a plain one with running "
            "statistics, and the only user of one convolution's or Linear's output. Nothing else "
            "may use the tensors of either.",
            stacklevel=2,
        )
    if not inplace:
        forwards.require_copyable(model, pairs.values())
    result = model if inplace else copy_sharing(model)
    with torch.no_grad():
        for name, layer in pairs.items():
            _fold(result.get_submodule(layer), result.get_submodule(name))
            rest = without_norm(result.get_submodule(name))
            for alias in norms[name]:
                result.set_submodule(alias, rest)
    note_copy(model, result)
    return result


def _fold(layer: Any, norm: Any) -> None:
    weight, (gain, shift) = layer.weight, gain_and_shift(norm, layer.bias)
    view = weight_view(layer, weight)
    scaled = view.to_matrix(in_float64(weight)) * gain[:, None]
    weight.copy_(view.from_matrix(scaled).to(weight.dtype))
    layer.bias = nn.Parameter(shift.to(weight.dtype).to(weight.device), weight.requires_grad)


def _pairs(model: nn.Module, example: Any) -> dict[str, str]:
    """The name of the layer for that of each BatchNorm."""
    space, uses = Workspace(model), _Uses()
    owners = members.parameter_owners(model)
    for name, module in space.model.named_modules():
        if not forwards.is_the_classes(module) or members.has_forward_hooks(module):
            continue
        if isinstance(module, NORM) and module.running_mean is not None:
            module.register_forward_pre_hook(functools.partial(uses.feed, name))
            if type(module).forward is not NORM.forward:
                module.register_forward_hook(functools.partial(uses.check_subclass, name))
        elif _is_plain(module) and _owns_alone(model.get_submodule(name), owners):
            module.register_forward_hook(functools.partial(uses.produce, name))
        else:
            continue
        uses.watch(name, module)
    for batch in each_batch([example]):
        with torch.no_grad(), uses:
            output = space.run(space.model, batch)
        gc.collect()
        # What outlives the call is in the output, whatever its type, or the model has kept it.
        uses.exposed.update(uses.outputs.values())
        del output
    return {
        norm: layer
        for norm, (layer, *others) in uses.sources.items()
        if not others
        and layer is not None
        and uses.users[layer] == {norm}
        and not {norm, layer} & uses.exposed
    }


def _is_norm_then_children(norm: Any, args: Any) -> bool:
    generator = torch.Generator().manual_seed(0)
    for x in args[:1]:  # The batch may be flat, and so miss a clamp.
        noise = 4 * torch.randn(x.shape, generator=generator, device="cpu").to(x)
        spread = (norm.running_var + norm.eps).sqrt().to(x).view(-1, *[1] * (x.dim() - 2))
        x = x + noise * spread
        known = norm.running_mean, norm.running_var, norm.weight, norm.bias
        try:
            expected = without_norm(norm)(F.batch_norm(x, *known, eps=norm.eps))
            return len(args) == 1 and torch.allclose(norm.forward(x), expected, 1e-4, 1e-5)
        except (RuntimeError, TypeError, ValueError):  # Its children serve something else.
            return False
    return False


def _owns_alone(layer: nn.Module, owners: collections.Counter[int]) -> bool:
    return all(owners[id(parameter)] == 1 for parameter in layer.parameters(recurse=False))


def _is_plain(layer: Any) -> bool:
    owner = forward_owner(type(layer))
    is_layer = linear.is_plain(type(layer)) or owner in convolution.Convolution.classes
    weight = members.parameters(layer).get("weight")
    return is_layer and type(weight) is nn.Parameter and not weight.is_meta


class _Uses(TorchFunctionMode):
    """Who uses each layer's output, and what feeds each BatchNorm. None is anything else.

    Attributes:
        exposed: the modules whose tensors are seen from outside, where folding would show.
    """

    def __init__(self) -> None:
        super().__init__()
        self.outputs: Any = WeakIdKeyDictionary()
        self.owners: dict[int, str] = {}
        self.users: dict[str, set[str | None]] = collections.defaultdict(set)
        self.sources: dict[str, set[str | None]] = collections.defaultdict(set)
        self.exposed: set[str] = set()
        self.running: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not isinstance(result, int | torch.Size | torch.dtype | torch.device):
            for tensor in filter(torch.is_tensor, pytree.tree_leaves((args, kwargs))):
                if tensor in self.outputs:
                    self.users[self.outputs[tensor]].add(self.running)
                if (owner := self.owners.get(id(tensor))) not in (None, self.running):
                    self.exposed.add(str(owner))
        return result

    def watch(self, name: str, module: nn.Module) -> None:
        self.owners |= {id(tensor): name for tensor in (*module.parameters(), *module.buffers())}
        module.register_forward_pre_hook(lambda *_: setattr(self, "running", name))
        module.register_forward_hook(lambda *_: setattr(self, "running", None))

    def produce(self, name: str, layer: Any, args: Any, output: Tensor) -> None:
        # BatchNorm takes the second dimension for the channels.
        if output.dim() == (2 if kind_of(layer).is_dense else layer.weight.dim()):
            self.outputs[output] = name
        else:
            self.exposed.add(name)

    def check_subclass(self, name: str, norm: Any, args: Any, output: Any) -> None:
        """Whether it is a BatchNorm and then its children, only its results can tell."""
        with unwatched():
            if not _is_norm_then_children(norm, args):
                self.exposed.add(name)

    def feed(self, name: str, norm: nn.Module, args: Any) -> None:
        self.sources[name].add(self.outputs.get(args[0]) if args else None)

"""Notices when torch gives one of our modules a place: in a QAT layer, or in DDP.

torch.ao's flows build quantizers from a QConfig and tell them nothing, and its fused Conv-BN passes
a product of its weight, which looks like any activation. The name under which a layer registers the
module is the one sure sign.
"""

import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from nuq_observers import qat
from nuq_observers._support.interpreter import callers
from nuq_observers._support.pickling import pickled
from nuq_observers.adapters import ddp, fx_mapping, graph_channels
from nuq_observers.model import channels, config, optimizers
from nuq_observers.model.preparation import expect_channels
from nuq_observers.nn import forwards, hooks, passes
from nuq_observers.nn.rounding import WEIGHT_SUFFIX
from nuq_observers.observers.base import NonUniformObserverBase, quantizer_of
from nuq_observers.observers.weights import as_matrix

_ADDING_QAT = {
    ("torch.ao.quantization.quantize", "prepare_qat"),
    ("torch.ao.quantization.quantize_fx", "prepare_qat_fx"),
    ("torchao.quantization.pt2e.quantize_pt2e", "prepare_qat_pt2e"),
}
_PLACING_IN_GRAPH = {("torch.ao.quantization.fx.prepare", "insert_observers_for_model")}
_PREPARING_GRAPH = {("torch.ao.quantization.fx.prepare", "prepare")}
_PLACING_IN_MODEL = {("torch.ao.quantization.quantize", "_add_observer_")}
_SWAPPING_NORMS = {("torch.nn.modules.batchnorm", "convert_sync_batchnorm")}
_LEAST_GAIN = 2.0**-14
_WEIGHT = "weight" + WEIGHT_SUFFIX
# By the identity of the observer inside, which FX may register under several names.
_wrappers = weakref.WeakValueDictionary[int, qat.FakeQuantize]()
_prepared = weakref.WeakSet[nn.Module]()
_told_of_channels = weakref.WeakSet[nn.Module]()


def is_preparing_qat() -> bool:
    """Torch's flows for PTQ and QAT build an observer alike, so only the caller tells which."""
    return bool(callers(_ADDING_QAT))


def _on_registration(parent: nn.Module, name: str, child: Any) -> nn.Module | None:
    given = child
    if isinstance(parent, torch.fx.GraphModule):
        fx_mapping.on_new_graph_module(parent)
        if config.observer_of(child) is not None:
            _expect_in_graph()
    for layer in (parent, child):
        _avoid_zero_gains(layer)
    if isinstance(child, NonUniformObserverBase) and _must_round(parent, name):
        child = _rounding(child)
    parts = child.modules() if child is not None and isinstance(parent, GraphModule) else [child]
    if any(isinstance(part, qat.FakeQuantize) for part in parts):
        _note_preparation(parent, child)
    if name == _WEIGHT and isinstance(child, qat.FakeQuantize):
        _as_weight_quantizer(parent, child)
    elif name == hooks.ACTIVATION and isinstance(child, qat.FakeQuantize | NonUniformObserverBase):
        if not isinstance(parent, qat.FakeQuantize) and hooks.activation_side(parent) != "input":
            expect_channels(parent, child, "output")
            _expect_by_order(parent, child)
        if isinstance(parent, nn.SyncBatchNorm) and callers(_SWAPPING_NORMS):
            hooks.quantize_output(parent)  # Torch moves a BatchNorm's children, but not its hooks.
    elif name == "module" and isinstance(parent, nn.parallel.DistributedDataParallel):
        ddp.attach(parent, child)
        ddp.share_packed_once(parent, child)
    return None if child is given else child


def _expect_in_graph() -> None:
    """Having placed its observers, prepare_fx copies them one by one to a new GraphModule."""
    for frame in [] if callers(_PLACING_IN_GRAPH) else callers(_PREPARING_GRAPH)[:1]:
        if (model := frame.f_locals["model"]) not in _told_of_channels:
            _told_of_channels.add(model)
            graph_channels.expect(model)


def _expect_by_order(parent: nn.Module, child: nn.Module) -> None:
    """For a module that does not know its own channels. Only torch's calls know the model."""
    if (frames := callers(_PLACING_IN_MODEL)) and channels.of_module(parent, "output") is None:
        from torch.ao.quantization import QuantStub

        is_entry = isinstance(parent, QuantStub)
        model = frames[-1].f_locals["module"]
        if any(module is parent for module in model.modules()):
            channels.expect(child, channels.by_order(model, parent, is_entry))


def _note_preparation(parent: nn.Module, child: nn.Module) -> None:
    """Does for the model that torch prepares what our `prepare_qat` does for its own."""
    for frame in callers(_ADDING_QAT)[:1]:
        given = prepared = frame.f_locals["model"]
        if frame.f_code.co_name != "prepare_qat":  # A graph shares its model's parameters.
            if not isinstance(prepared := parent, GraphModule):
                return
        elif frame.f_back is not None and frame.f_back.f_code.co_name == "wrapper":
            # `model` is the copy by now. Only the decorator that deprecates it has the original.
            outer = frame.f_back.f_locals
            given = (*outer.get("args", ()), outer.get("kwargs", {}).get("model", given))[0]
        passes.note_model(prepared, child)
        if prepared not in _prepared:
            _prepared.add(prepared)
            optimizers.note_copy(given, prepared)


def _avoid_zero_gains(layer: nn.Module | None) -> None:
    """Torch's fused Conv-BN divides by the BatchNorm's weight, which a ResNet may start at zero."""
    children = getattr(layer, "__dict__", {}).get("_modules", {})
    is_fused = "bn" in children and isinstance(children.get(_WEIGHT), qat.FakeQuantize)
    if is_fused and is_preparing_qat() and (gain := children["bn"].weight) is not None:
        gain.detach().masked_fill_(gain == 0, _LEAST_GAIN)


def _must_round(parent: nn.Module, name: str) -> bool:
    if isinstance(parent, qat.FakeQuantize) or not name.startswith((_WEIGHT, hooks.ACTIVATION)):
        return False
    if callers(_PLACING_IN_GRAPH):  # It compares their types, and registers them again.
        return False
    return name == _WEIGHT or _WEIGHT in parent._modules or is_preparing_qat()


def _rounding(observer: NonUniformObserverBase) -> qat.FakeQuantize:
    if (wrapper := _wrappers.get(id(observer))) is None:
        wrapper = _wrappers[id(observer)] = qat.FakeQuantize(lambda: observer)
        wrapper.to(quantizer_of(observer).stored.device)
        wrapper.register_load_state_dict_pre_hook(_load_bare_observer)
    return wrapper


@pickled
def _load_bare_observer(wrapper: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Releases 0.1 and 0.2 stored the observer itself in this place."""
    if prefix + "header" in state:
        for key in [key for key in state if key.startswith(prefix)]:
            state[f"{prefix}{hooks.ACTIVATION}.{key.removeprefix(prefix)}"] = state.pop(key)
        state.update({prefix + name: getattr(wrapper, name) for name in qat.SWITCHES})


def _as_weight_quantizer(layer: nn.Module, child: qat.FakeQuantize) -> None:
    quantizer, weight = qat.bind(child, "weight"), layer._parameters.get("weight")
    is_sized = quantizer.stored.padded()[1].dim() > 0
    if quantizer.role == "weight" and not is_sized and type(weight) is nn.Parameter:
        qat.bind(child, None, shape=as_matrix(weight.to("meta")).shape)


@pickled
def _warn_of_float_training(module: nn.Module, args: tuple[Tensor, ...]) -> None:
    """Only a model that release 0.1 or 0.2 pickled has this hook."""
    if not module.training or not torch.is_grad_enabled():
        return
    forwards.unhook(module, lambda hook: hook is _warn_of_float_training)
    warnings.warn(
        "this model trains in float: its qconfig has observers, which round nothing. Prepare "
        "the float model again.",
        stacklevel=2,
    )


nn.modules.module.register_module_module_registration_hook(_on_registration)  # type: ignore[arg-type]

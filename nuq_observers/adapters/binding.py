"""Notices when torch gives one of our modules a place: in a QAT layer, or in DDP.

torch.ao's flows build quantizers from a QConfig and tell them nothing, and its fused Conv-BN passes
a product of its weight, which looks like any activation. The name under which a layer registers the
module is the one sure sign.
"""

import warnings

import torch
from torch import Tensor, nn

from nuq_observers import qat
from nuq_observers._support.pickling import pickled
from nuq_observers.adapters import ddp
from nuq_observers.model.preparation import expect_channels
from nuq_observers.nn import forwards, hooks
from nuq_observers.nn.rounding import WEIGHT_SUFFIX
from nuq_observers.observers.base import NonUniformObserverBase
from nuq_observers.observers.factory import FloatObserver
from nuq_observers.observers.weights import as_matrix


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "weight" + WEIGHT_SUFFIX:
        _as_weight_quantizer(parent, child)
    elif name == hooks.ACTIVATION and isinstance(child, qat.FakeQuantize | NonUniformObserverBase):
        if not isinstance(parent, qat.FakeQuantize) and hooks.activation_side(parent) != "input":
            expect_channels(parent, child, "output")
    elif name == "module" and isinstance(parent, nn.parallel.DistributedDataParallel):
        ddp.attach(parent, child)
        ddp.share_packed_once(parent, child)


def _as_weight_quantizer(layer: nn.Module, child: nn.Module | None) -> None:
    if isinstance(child, qat.FakeQuantize):
        quantizer, weight = qat.bind(child, "weight"), layer._parameters.get("weight")
        is_sized = quantizer.stored.padded()[1].dim() > 0
        if quantizer.role == "weight" and not is_sized and type(weight) is nn.Parameter:
            qat.bind(child, None, shape=as_matrix(weight.to("meta")).shape)
    elif isinstance(child, NonUniformObserverBase | FloatObserver):
        activation = getattr(getattr(layer, "qconfig", None), "activation", None)
        if isinstance(child, NonUniformObserverBase) or (
            activation is not None and isinstance(activation(), NonUniformObserverBase)
        ):
            child.register_forward_pre_hook(_warn_of_float_training)


@pickled
def _warn_of_float_training(module: nn.Module, args: tuple[Tensor, ...]) -> None:
    if not module.training or not torch.is_grad_enabled():
        return
    forwards.unhook(module, lambda hook: hook is _warn_of_float_training)
    warnings.warn(
        "this model trains in float: its qconfig has observers, which round nothing. For "
        "torch.ao's prepare_qat, make it with nuq.qconfig(..., qat=True), or use nuq.FakeQuantize.",
        stacklevel=2,
    )


nn.modules.module.register_module_module_registration_hook(_on_registration)

"""What torch.ao's own convert, prepare_qat and prepare_fx need to work with our observers."""

from typing import Any

import torch
from torch import nn

from nuq_observers._support import ao
from nuq_observers.adapters import eager
from nuq_observers.model import config
from nuq_observers.model.preparation import attach_weight_quantizers, expect_channels
from nuq_observers.model.sites import layer_weights
from nuq_observers.nn import hooks
from nuq_observers.nn.kinds import kind_of
from nuq_observers.nn.kinds.linear import gpt2_conv1d
from nuq_observers.nn.replicas import own_containers
from nuq_observers.nn.rounding import check_forward, round_weights

_LEFT_OUT_OF_QAT = (
    *(nn.Conv1d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.RNN, nn.LSTM, nn.GRU, nn.RNNCell, nn.LSTMCell, nn.GRUCell, nn.MultiheadAttention),
)


def module_mappings() -> dict[type, Any]:
    """For ``torch.ao.quantization.convert(prepared, mapping=...)``. It covers every type.

    That function never converts the root module, and takes tied weights one at a time.
    `nuq.convert` has neither limit.
    """
    usual = nn.Linear, nn.Conv2d, nn.Conv3d, *_LEFT_OUT_OF_QAT
    return _EveryType(dict.fromkeys(usual, _Converted))


def qat_module_mappings() -> dict[type, Any]:
    """For ``torch.ao.quantization.prepare_qat(model, mapping=...)``.

    It adds Conv1d, ConvTranspose, recurrent and attention layers and GPT-2's Conv1D to torch's own.
    """
    from torch.ao.quantization import get_default_qat_module_mappings

    added = *_LEFT_OUT_OF_QAT, *gpt2_conv1d()
    mapping: dict[Any, Any] = get_default_qat_module_mappings() | dict.fromkeys(added, _Trainable)
    mapping.pop(nn.modules.linear.NonDynamicallyQuantizableLinear, None)
    return mapping


def backend_config() -> Any:
    """For `prepare_fx` and `prepare_qat_fx`: torch's patterns, without its limits of int8.

    It adds QAT for the layers that `qat_module_mappings` adds.
    """
    from torch.ao.quantization import backend_config as stock

    tags, backend = (ao.ACTIVATION_TAG, torch.float32), stock.BackendConfig("nuq_observers")
    dtypes = [stock.DTypeConfig(tag, tag, ao.WEIGHT_TAG, torch.float32) for tag in tags]
    patterns = {own.pattern or id(own): own for own in stock.get_native_backend_config().configs}
    for pattern in patterns.values():
        static = (own for own in pattern.dtype_configs if not own.is_dynamic)
        if any(own.input_dtype is ao.ACTIVATION_TAG for own in static):
            pattern.set_dtype_configs(dtypes)
    for cls in _LEFT_OUT_OF_QAT:
        patterns.setdefault(cls, stock.BackendPatternConfig(cls)).set_qat_module(_TrainableInGraph)
    for table in (nn.Embedding, nn.EmbeddingBag):
        patterns[table].qat_module = None  # Torch's take only its own observers.
    return backend.set_backend_pattern_configs(list(patterns.values()))


class _EveryType(dict[type, Any]):
    """Stock convert drops, in silence, the observer of any type that its mapping lacks."""

    def __contains__(self, cls: object) -> bool:
        return True

    def __missing__(self, cls: type) -> Any:
        return _Converted


def _without_hooks(module: nn.Module) -> nn.Module:
    """Torch copies a module's hooks onto its replacement, which must therefore not have them."""
    twin = own_containers(module)
    for name in ("_forward_pre_hooks", "_forward_hooks"):
        getattr(twin, name).clear()
    return twin


class _Converted:
    @staticmethod
    def from_float(module: nn.Module) -> nn.Module:
        if not config.is_quantizer(module):
            # In place, so that the module's other names, which torch skips, are converted too.
            holder = nn.ModuleDict({type(module).__name__: module})
            holder.training = module.training
            eager.plan(holder).apply(holder)
        return _without_hooks(module)


class _TrainableInGraph(nn.Module):
    """Stands for a QAT class. The layer keeps its own, and rounds as under nuq.prepare_qat."""

    @classmethod
    def from_float(cls, module: Any) -> nn.Module:
        layer, qconfig = _without_hooks(module), module.qconfig
        for key in kind_of(layer).inner_layers:
            setattr(layer, key, cls._with_quantizers(own_containers(getattr(layer, key)), qconfig))
        return cls._with_quantizers(layer, qconfig)

    @staticmethod
    def _with_quantizers(layer: Any, qconfig: Any) -> Any:
        if not config.stays_float(qconfig.weight, "weight"):
            keys = layer_weights(name := type(layer).__name__, layer)
            check_forward(layer, name)
            round_weights(layer, name)
            built = {key: config.build(qconfig.weight, "weight", None, True) for key in keys}
            attach_weight_quantizers(layer, built)
        hooks.hide_qconfig(layer)
        return layer


class _Trainable(_TrainableInGraph):
    @classmethod
    def from_float(cls, module: Any) -> nn.Module:
        layer = super().from_float(module)
        quantizer = config.build(module.qconfig.activation, "activation", None, True)
        if quantizer is not None:
            side = "output" if kind_of(layer).has_tensor_output else "input"
            expect_channels(layer, quantizer, side)
            hooks.attach_activation(layer, quantizer, side)
        return layer

"""QConfigs for our observers."""

from collections.abc import Callable
from typing import Any

from torch import nn

from nuq_observers._support import ao, checks
from nuq_observers.observers.base import NonUniformObserverBase, quantizer_of
from nuq_observers.observers.factory import Factory, FloatObserver
from nuq_observers.qat import FakeQuantize, bind, refresh_switch

Constructor = Callable[..., nn.Module]
USE_OURS = "use an observer of nuq_observers, such as FixedLevelsObserver with nuq.levels.uniform()"


def qconfig(
    weight: Constructor | None, activation: Constructor | None = None, *, qat: bool = False
) -> ao.QConfig:
    """Makes a torch.ao QConfig that works in our flows and in torch's own.

    Args:
        weight: an observer or FakeQuantize class, or the result of its `with_args()`. None leaves
            weights float.
        activation: the same for activations.
        qat: wraps each observer in a FakeQuantize. Every `prepare_qat`, ours or torch's, does so
            anyway.
    """
    if weight is None and activation is None:
        raise ValueError("a qconfig needs a weight or an activation observer, got None for both")
    return ao.QConfig(
        activation=_tagged(activation, "activation", qat), weight=_tagged(weight, "weight", qat)
    )


def _tagged(constructor: Any, role: str, qat: bool) -> Any:
    built = _construct(constructor, role)
    if built is None:
        return Factory(FloatObserver, role=role)
    if not isinstance(built, NonUniformObserverBase | FakeQuantize):
        return constructor
    if qat and not isinstance(built, FakeQuantize):
        return Factory(FakeQuantize, observer=constructor, role=role)
    if isinstance(constructor, Factory):
        return constructor.with_args(role=role)
    return Factory(constructor, role=role)


def build(constructor: Any, role: str, layer: str | None, qat: bool) -> nn.Module | None:
    """The observer, or for `qat` the FakeQuantize, that one half of a QConfig describes."""
    built = _construct(constructor, role)
    observer = observer_of(built)
    where = f"the {role}" + ("" if layer is None else f" of layer {layer!r}")
    if observer is None:
        if built is not None and qat != isinstance(built, ao.FakeQuantizeBase):
            raise TypeError(f"{where} has a {type(built).__name__}: {USE_OURS}")
        return built
    if qat and built is observer:
        built = FakeQuantize(constructor)
        observer = built.activation_post_process
    checks.bits(observer.bits)
    quantizer = quantizer_of(observer, role)
    if quantizer.role != role:
        raise ValueError(f"{where} has an observer with role={quantizer.role!r}")
    quantizer.layer = layer
    if isinstance(built, FakeQuantize):
        bind(built, role)
    return built if qat else observer


def observer_of(module: object) -> NonUniformObserverBase | None:
    inner = module.activation_post_process if isinstance(module, FakeQuantize) else module
    return inner if isinstance(inner, NonUniformObserverBase) else None


def is_switched_off(module: object) -> bool:
    """Whether this is a FakeQuantize, ours or torch's, under `disable_fake_quant`."""
    if isinstance(module, FakeQuantize):
        return not refresh_switch(module)
    return isinstance(module, ao.FakeQuantizeBase) and not module.fake_quant_enabled.any()


def is_quantizer(module: object) -> bool:
    return isinstance(module, ao.ObserverBase | ao.FakeQuantizeBase)


def stays_float(constructor: Any, role: str) -> bool:
    return _construct(constructor, role) is None


def _construct(constructor: Any, role: str) -> nn.Module | None:
    if constructor is None:
        return None
    is_factory = callable(constructor) and not isinstance(constructor, nn.Module)
    built = constructor() if is_factory else None
    if isinstance(built, ao.PlaceholderObserver | nn.Identity):
        return None
    if not is_quantizer(built):
        raise TypeError(f"{role} must be an observer class or its with_args(), got {constructor!r}")
    return built

"""The layers that torch.ao's `fuse_modules` and `prepare_qat` make."""

from typing import Any

import torch
from torch import Tensor, nn

from nuq_observers.nn.kinds import weight_names
from nuq_observers.nn.layers import float_class


def fused_layer(module: nn.Module) -> nn.Module | None:
    """The Conv or Linear in one of the Sequentials that torch.ao's `fuse_modules` makes."""
    is_fused = isinstance(module, nn.Sequential) and type(module).__module__.startswith("torch.ao.")
    first = next(module.children(), None) if is_fused else None
    return first if first is not None and weight_names(first) else None


def become(container: nn.Module, layer: nn.Module) -> None:
    """Makes a fused container into the layer in it. The container's names and hooks stay."""
    vars(container).update({key: value for key, value in vars(layer).items() if "hook" not in key})
    container.__class__ = type(layer)


def is_stock_qat(layer: nn.Module) -> bool:
    return float_class(layer) is not type(layer)


def refuse_stock_attention(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if type(module).__module__ == "torch.ao.nn.quantizable.modules.activation":
            raise TypeError(
                f"torch.ao's prepare replaced {name!r} with its own attention, which only its "
                "int8 conversion can finish: use nuq.prepare"
            )


def has_relu(layer: nn.Module) -> bool:
    if not is_stock_qat(layer):
        return False
    from torch.ao.nn.intrinsic import qat

    plain = qat.LinearReLU, qat.ConvReLU1d, qat.ConvReLU2d, qat.ConvReLU3d
    return isinstance(layer, (*plain, qat.ConvBnReLU1d, qat.ConvBnReLU2d, qat.ConvBnReLU3d))


def with_batch_norm(layer: Any) -> tuple[Tensor, Tensor]:
    """The weight exactly as torch.ao's fused modules show it to FakeQuantize, and its bias."""
    norm = layer.bn
    factor = norm.weight / torch.sqrt(norm.running_var + norm.eps)
    shift = -norm.running_mean if layer.bias is None else layer.bias - norm.running_mean
    weight = layer.weight * factor.reshape(-1, *[1] * (layer.weight.dim() - 1))
    return weight, (shift * factor + norm.bias).requires_grad_(norm.bias.requires_grad)

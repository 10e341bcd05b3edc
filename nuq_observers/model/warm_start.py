"""Starts quantization-aware training from a converted model, or from an earlier training."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from nuq_observers import ops, qat
from nuq_observers._support import checks
from nuq_observers.fit.channel_moments import Units
from nuq_observers.formats import Format, compute_dtype
from nuq_observers.model import config, equalizing
from nuq_observers.model.sites import INPUT, Site
from nuq_observers.nn import ActivationQuantizer, activation, members
from nuq_observers.nn.basis import Basis
from nuq_observers.nn.equalization import Equalization, folded_into
from nuq_observers.nn.kinds import weight_view
from nuq_observers.nn.names import join
from nuq_observers.nn.packed import packed_weights
from nuq_observers.nn.replicas import beside, unwrapped
from nuq_observers.observers.base import equalizer_of, quantizer_of, settings_of
from nuq_observers.packed import PackedTensor


def plan(start: nn.Module, model: nn.Module, quantizers: dict[Site, Any]) -> dict[str, Tensor]:
    """Hands the new quantizers what they keep of `start`, and returns values for `fill`."""
    checks.module("start", start)
    start, own = beside(unwrapped(start), model), _tensors(model)
    values = {
        name: tensor.detach()
        for name, tensor in _tensors(start).items()
        if name in own and own[name].shape == tensor.shape
    }
    for site, quantizer in quantizers.items():
        try:
            earlier, name = site.quantizer_in(start), join(site.path, site.operand)
        except AttributeError:
            raise ValueError(f"start has no layer {site.path!r}: convert the same model") from None
        if isinstance(earlier, ActivationQuantizer):
            if _can_adopt(site.path, quantizer, activation.format_of(earlier)):
                qat.adopt(quantizer, earlier.levels, earlier.scale, None)
                _adopt_units(site.path, quantizer, earlier.equalization)
        elif not site.is_weight:
            _go_on(quantizer, earlier)
        elif earlier is not None and name in values:
            of_input = quantizers.get(Site(site.path, INPUT))
            _weight_goes_on(site.path, quantizer, earlier, of_input, start.get_submodule(site.path))
        else:
            layers = model.get_submodule(site.path), start.get_submodule(site.path)
            of_input = quantizers.get(Site(site.path, INPUT))
            values[name] = _from_codes(site, quantizer, of_input, *layers)
    return values


def fill(model: nn.Module, values: dict[str, Tensor]) -> None:
    own = _tensors(model)
    for name, tensor in values.items():
        own[name].detach().copy_(tensor)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name, _, _, tensor in members.tensor_slots(model)}


def _go_on(quantizer: Any, trained: Any) -> None:
    """A quantizer that is just like the trained one takes its state. Any other starts anew."""
    if _is_alike(quantizer, trained):
        switches = {name: quantizer.get_buffer(name) for name in qat.SWITCHES}
        quantizer.load_state_dict(trained.state_dict() | switches)


def _is_alike(quantizer: Any, trained: Any) -> bool:
    if not isinstance(quantizer, qat.FakeQuantize) or type(trained) is not type(quantizer):
        return False
    new, old = (
        (settings_of(m.activation_post_process), m.normalize, list(members.parameters(m)))
        for m in (quantizer, trained)
    )
    return new == old


def _weight_goes_on(name: str, quantizer: Any, trained: Any, of_input: Any, source: Any) -> None:
    """Its fit holds only in the units that its input had."""
    units, folds = folded_into(source), equalizing.is_folded(of_input)
    if not _is_alike(quantizer, trained) or (units is not None and not folds):
        return
    _go_on(quantizer, trained)
    status = quantizer_of(quantizer.activation_post_process).stored.status
    is_final = status.adopted or (status.trained and members.parameters(quantizer))
    if folds and is_final and not _is_alike(of_input, Site("", INPUT).quantizer_in(source)):
        _adopt_units(name, of_input, units)


def _from_codes(
    site: Site, quantizer: Any, of_input: Any, layer: nn.Module, source: nn.Module
) -> Tensor:
    name, key, _ = site
    packed, weight = packed_weights(source), getattr(layer, key).detach()
    view = weight_view(layer, weight)
    if key not in packed or packed[key].view != view:
        raise ValueError(f"start has no packed {key} of the shape {view.shape} in {name!r}")
    if packed[key].rotation_width > 1:
        raise ValueError(
            f"training cannot go on from {name!r}, which was made with rotate=True or with "
            "recipe='best'. Use column_scales and output_aware."
        )
    matrix, basis = packed[key].matrix, packed[key].basis
    scale = matrix.scale.to(compute_dtype(weight.dtype))
    units: Any = folded_into(source)
    fold, unfold = (
        (lambda m: m) if units is None else functools.partial(getattr(units, way), layer)
        for way in ("fold", "unfold")
    )
    values = _nearest_with_codes(view.to_matrix(weight), matrix, scale, basis, fold, unfold)
    if _can_adopt(name, quantizer, matrix.format):
        qat.adopt(quantizer, matrix.levels, scale, basis.into(fold(values)))
        if basis.column_scale is not None:
            qat.scale_columns(quantizer, basis.column_scale)
        if units is not None or equalizing.is_folded(of_input):
            _adopt_units(name, of_input, units)
        if units is not None and units.bias is not None:  # It goes with these codes.
            of_input.register_buffer("bias", units.bias.clone())
    return view.from_matrix(values)


def _adopt_units(name: str, quantizer: Any, units: Equalization | None) -> None:
    own = (observer := config.observer_of(quantizer)) and equalizer_of(observer)
    if units is not None and (not own or (units.is_folded and not own.channels.is_folded)):
        raise ValueError(
            f"layer {name!r} of start has evened out its input's channels, which needs a quantized "
            "weight, and an input with one scale: use the qconfig that made it"
        )
    if own:
        own.write(units and Units(units.scale, units.shift), is_pinned=True)


def _can_adopt(name: str, quantizer: Any, source: Format) -> bool:
    """False for a step down in width, or for one of torch's own."""
    observer, (bits, per_channel, *_) = config.observer_of(quantizer), source.codebook
    if observer is None or bits > observer.bits:
        return False
    if quantizer.normalize:
        raise ValueError("normalize=True changes the weights, so it cannot go on from start")
    own = quantizer_of(observer).spec.format
    if own.minima or source.minima:
        raise ValueError(
            f"layer {name!r} has minima, which follow the weight and cannot go on from start"
        )
    if len({(f.granularity, f.codebook.per_channel, f.scales[1:]) for f in (own, source)}) > 1:
        raise ValueError(
            f"layer {name!r} of start has {bits} bits, {source.granularity} and "
            f"per_channel_levels={per_channel}, which does not suit {observer}: use the qconfig "
            "that made it, or fewer bits"
        )
    return True


def _nearest_with_codes(
    weight: Tensor, packed: PackedTensor, scale: Tensor, basis: Basis, fold: Any, unfold: Any
) -> Tensor:
    """Values near `weight` that round to the packed codes, which GPTQ may have moved."""
    grid, codes = (packed.levels, scale, packed.format.granularity), packed.codes()
    rounded = values = unfold(basis.out_of(packed.dequantize()).to(weight.dtype))
    for share in (1 / 8, 1 / 4, 1 / 2, 1):
        candidate = torch.lerp(rounded, weight, share)
        rest = ops.above(basis.into(fold(candidate)), packed.format, packed.minimum)
        values = torch.where(ops.encode(rest, *grid, None) == codes, candidate, values)
    return values

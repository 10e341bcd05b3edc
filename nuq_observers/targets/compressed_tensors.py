"""Folders in the format of compressed-tensors, which vLLM and transformers load without us.

The command's help reads this module, so only its functions import optional packages.
"""

import collections
import copy
import json
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nuq_observers._support import extras
from nuq_observers.formats import FORMATS, Format, Grid, ScaleRule, scales
from nuq_observers.model import config
from nuq_observers.model.rules import Rules
from nuq_observers.nn import history, names
from nuq_observers.nn.kinds import kind_of, weight_names, weight_view
from nuq_observers.nn.layers import PACKED_SUFFIX, WeightView
from nuq_observers.nn.packed import all_packed_weights, packed_weights
from nuq_observers.observers.fixed import FixedLevelsObserver
from nuq_observers.packed import PackedTensor, pack, quantize

METHOD = "compressed-tensors"
STEPS_KEY = "nuq_observers_steps"  # In config.json. It also tells that we wrote the folder.
BARRED = dict.fromkeys((history.COLUMN_SCALES, history.ROTATION), "the format has no place for it")
_CODES, _SCALE, _SHAPE, _DIVISOR = (
    f"weight_{part}" for part in ("packed", "scale", "shape", "global_scale")
)


class Scheme(NamedTuple):
    """One kind of folder.

    Attributes:
        row: the named format that has its levels.
        preset, packing: compressed-tensors' names for the scheme and for its tensors' layout.
        groups: the sizes that vLLM's kernels take, the usual one first.
    """

    row: str
    preset: str
    packing: str
    groups: tuple[int, ...]


SCHEMES = {
    "w4a16": Scheme("q4_0", "W4A16", "pack-quantized", (128, 64, 32)),
    "nvfp4": Scheme("nvfp4", "NVFP4A16", "nvfp4-pack-quantized", (16,)),
    "mxfp4-ct": Scheme("mxfp4", "MXFP4A16", "mxfp4-pack-quantized", (32,)),
}


class Target:
    """A scheme as it applies to one model. It reads no weight, and makes every refusal.

    Args:
        skeleton: the float model, on the meta device.
        rules: they choose the layers.

    Attributes:
        rules: those rules, with this format, and less the layers that it cannot hold.
    """

    def __init__(self, name: str, skeleton: Any, rules: Rules) -> None:
        with extras.required(METHOD):
            import compressed_tensors  # noqa: F401
        self.name, self.scheme, self.skeleton = name, SCHEMES[name], skeleton
        self.format = row = FORMATS[self.scheme.row]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The work itself warns of layers that stay float.
            views = {path: _views(skeleton.get_submodule(path)) for path in rules.select(skeleton)}
        skip = self._left_float(views)
        widths = {v.matrix_shape[1] for p in views.keys() - skip for v in views[p].values()}
        group = next(size for size in self.scheme.groups if not any(w % size for w in widths))
        if self.is_integer:  # Both readers cast these scales to the model's dtype.
            dtype = torch.float16 if skeleton.dtype is torch.float16 else torch.bfloat16
            granularity = row.granularity._replace(group_size=group)
            self.format = Format(row.codebook, granularity, ScaleRule(dtype))
        self.rules = Rules((*rules.skip, *skip), default=config.qconfig(self._observer()))

    @property
    def is_integer(self) -> bool:
        return self.scheme.preset == "W4A16"

    @property
    def has_global_scale(self) -> bool:
        return self.format.scales.dtype is scales.E4M3

    def share_global_scales(self, model: nn.Module) -> None:
        """Rounds again the rare groups that are too small for a global scale that layers share."""
        for path, unit in self._units(model).items():
            weight = packed_weights(model.get_submodule(path))["weight"]
            matrix = weight.matrix
            if not (scale := scales.round_under(matrix.scale, unit)).equal(matrix.scale):
                weight.hold(pack(matrix.dequantize(), Grid(matrix.levels, scale, matrix.format)))

    def write(self, model: Any, folder: Path, dtype: torch.dtype) -> None:
        """`model` was quantized by `rules`, and has been through `share_global_scales`."""
        state = model.state_dict().items()
        floats = {key: t.cpu() for key, t in state if f"{PACKED_SUFFIX}." not in key}
        ignored, units = self._ignored(set(floats)), self._units(model)
        for tied, source in self.skeleton.all_tied_weights_keys.items():
            if tied in floats and floats[tied].equal(floats[source]):
                del floats[tied]
        tensors = self._as_stored(floats)
        for path, layer in model.named_modules():
            for key, weight in packed_weights(layer).items():
                tensors |= self._parts(f"{path}.{key}", weight.matrix, weight.view, units.get(path))
        # transformers decodes FP4 to bfloat16 alone, and a model of another dtype would then fail.
        shell = copy.deepcopy(self.skeleton).to(dtype if self.is_integer else torch.bfloat16)
        steps = history.tally(weight.history for weight in all_packed_weights(model))
        shell.config.update({"quantization_config": self._describe(ignored), STEPS_KEY: steps})
        shell.save_pretrained(folder, state_dict=tensors, save_original_format=False)

    def _left_float(self, views: dict[str, dict[str, WeightView]]) -> list[str]:
        by_reason, sizes = collections.defaultdict(list), collections.Counter[str | None]()
        for path, own in views.items():
            reason = next(filter(None, (self._obstacle(path, *item) for item in own.items())), None)
            by_reason[reason].append(path)
            sizes[reason] += sum(torch.Size(view.shape).numel() for view in own.values())
        if (usual := sizes.most_common()[0][0]) is not None:
            raise ValueError(
                f"{self.name} cannot hold most of this model, such as {by_reason[usual][0]!r}, "
                f"because {usual}"
            )
        del by_reason[None]
        for reason, paths in by_reason.items():
            names.warn_float(paths, str(reason))
        return [path for paths in by_reason.values() for path in paths]

    def _obstacle(self, path: str, key: str, view: WeightView) -> str | None:
        layer, columns = self.skeleton.get_submodule(path), view.matrix_shape[1]
        if not (isinstance(layer, nn.Linear) or kind_of(layer).is_stack):
            return f"compressed-tensors packs no {type(layer).__name__}"
        if columns % (least := self.scheme.groups[-1]):
            return f"a width of {columns} is no multiple of {least}"
        if view.is_stack and self.has_global_scale:
            return "transformers would load experts without their global scales. w4a16 holds them"
        pieces = self._as_stored({f"{path}.{key}": torch.empty(view.shape, device="meta")})
        are_linear = (
            n.endswith(".weight") and t.shape[1:] == (columns,) for n, t in pieces.items()
        )
        if view.transposed_groups or not all(are_linear):
            return "the model's checkpoints do not store such a weight as Linear layers"
        return None

    def _observer(self) -> Any:
        if self.has_global_scale:
            return NVFP4Observer.with_args(levels=self.scheme.row)
        dtype, group = self.format.scales.dtype, self.format.granularity.group_size
        # A search for the least error finds scales between the powers of two, and does worse.
        clip = "max" if dtype is scales.E8M0 else None
        return FixedLevelsObserver.with_args(
            levels=self.scheme.row, group_size=group, scale_dtype=dtype, clip=clip
        )

    def _units(self, model: nn.Module) -> dict[str, Tensor]:
        """Each layer's global scale, if the scheme has any.

        vLLM joins layers such as q, k and v into one, and keeps only one of their global scales.
        So the layers of one module that have inputs of one width share theirs.
        """
        teams = collections.defaultdict[Any, dict[str, Tensor]](dict)
        for path, layer in model.named_modules() if self.has_global_scale else ():
            for weight in packed_weights(layer).values():
                team = path.rpartition(".")[0], weight.view.matrix_shape[1]
                teams[team][path] = scales.power_unit(weight.matrix.scale)
        return {path: max(team.values(), key=float) for team in teams.values() for path in team}

    def _as_stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """In the names and pieces of the model's own checkpoints, which are what vLLM knows."""
        from transformers.core_model_loading import revert_weight_conversion

        return dict(revert_weight_conversion(self.skeleton, tensors))

    def _parts(
        self, name: str, matrix: PackedTensor, view: WeightView, unit: Tensor | None
    ) -> dict[str, Tensor]:
        from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
        from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

        scale = matrix.stored_scale if unit is None else matrix.scale / unit
        # The pieces of a weight are runs of its rows, so its scales come apart as its levels do.
        levels, factors = (
            self._as_stored({name: part.cpu().view(*view.shape[:-1], -1)})
            for part in (matrix.levels[matrix.codes().int()], scale)
        )
        found = dict[str, Tensor]()
        for key, own in levels.items():
            parts = {_SCALE: factors[key].clone(memory_format=torch.contiguous_format)}
            if self.is_integer:
                parts[_CODES] = pack_to_int32(own.to(torch.int8), matrix.bits)
                parts[_SHAPE] = torch.tensor(own.shape)
            else:
                parts[_CODES] = pack_fp4_to_uint8(own)
            if unit is not None:
                parts[_SCALE], parts[_DIVISOR] = parts[_SCALE].to(scales.E4M3), 1 / unit.cpu()[None]
            found |= {key.removesuffix("weight") + part: t for part, t in parts.items()}
        return found

    def _ignored(self, float_keys: set[str]) -> list[str]:
        """Whatever a reader may build as a Linear, as vLLM does routers, by both of its names."""
        own = self.skeleton.state_dict()
        tables = (n for n, m in self.skeleton.named_modules() if isinstance(m, nn.Embedding))
        looked_up = {f"{name}.weight" for name in tables}
        own = {key: own[key] for key in own.keys() & float_keys - looked_up}
        matrices = (key for key, t in (own | self._as_stored(own)).items() if t.dim() == 2)
        return sorted(key.removesuffix(".weight") for key in matrices if key.endswith(".weight"))

    def _describe(self, ignored: list[str]) -> dict[str, Any]:
        from compressed_tensors import quantization

        scheme = quantization.preset_name_to_scheme(self.scheme.preset, ["Linear"])
        scheme.weights.group_size = self.format.granularity.group_size
        scheme.format = self.scheme.packing
        whole = quantization.QuantizationConfig(
            config_groups={"group_0": scheme},
            format=self.scheme.packing,
            quantization_status="compressed",
            ignore=ignored,
        )
        # vLLM pins an older compressed-tensors, which refuses newer keys even if they are null.
        return dict(whole.model_dump(mode="json", exclude_none=True))


def _views(layer: nn.Module) -> dict[str, WeightView]:
    return {key: weight_view(layer, getattr(layer, key)) for key in weight_names(layer)}


class _UnderPowerOfTwo(ScaleRule):
    def round(self, scale: Tensor) -> Tensor:
        return scales.round_under(scale, scales.power_unit(scale))


class NVFP4Observer(FixedLevelsObserver):
    """For PTQ, with a power of two as the tensor's scale.

    Layers can then share the largest of theirs and keep their values, which are exact in bfloat16.
    """

    def _new_quantizer(self, *args: Any) -> Any:
        spec = (quantizer := super()._new_quantizer(*args)).spec
        spec.format = spec.format._replace(scales=_UnderPowerOfTwo(scales.E4M3))
        return quantizer


# Reading


def description_of(path: Path) -> dict[str, Any] | None:
    """The config.json of a compressed-tensors folder, whoever wrote it. None for anything else."""
    try:
        found = dict(json.loads((path / "config.json").read_bytes()))
        return found if found["quantization_config"]["quant_method"] == METHOD else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def loading_options(path: Path, settings: Any) -> dict[str, Any]:
    """With these, transformers decodes such a folder into a float32 model. Others need none."""
    if (description := description_of(path)) is None:
        return {}
    with extras.required(METHOD):
        import compressed_tensors  # noqa: F401

    own = description["quantization_config"]
    parts = [own, *(g for g in own.get("config_groups", {}).values() if isinstance(g, dict))]
    for key in ("input_activations", "output_activations", "kv_cache_scheme", "transform_config"):
        if any(part.get(key) for part in parts):
            raise ValueError(f"{path} has {key}, and only quantized weights can be measured")
    (settings := copy.deepcopy(settings)).quantization_config = own | {"dequantize": True}
    return {"dtype": torch.float32, "config": settings}


def take_layers(
    description: Mapping[str, Any], owners: dict[str, Any]
) -> Iterator[tuple[str, str, int, PackedTensor]]:
    """Each packed weight's name, scheme and bytes, and its codes under a scale of one.

    Args:
        owners: the open file of each tensor. It keeps the tensors that are in none of our schemes.
    """
    with extras.required(METHOD):
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
        from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    own = description["quantization_config"]
    name = next((key for key in SCHEMES if SCHEMES[key].packing == own.get("format")), None)
    groups = (group["weights"] for group in own.get("config_groups", {}).values())
    if name is None or not all(
        g["num_bits"] == 4 and g.get("symmetric", True) for g in groups if g
    ):
        return
    table = FORMATS[SCHEMES[name].row].codebook.table()
    for layer in [key.removesuffix(_CODES) for key in owners if key.endswith(_CODES)]:
        keys = {part: layer + part for part in (_CODES, _SCALE, _SHAPE, _DIVISOR)}
        parts = {part: owners.pop(k).get_tensor(k) for part, k in keys.items() if k in owners}
        if (codes := parts[_CODES]).dtype is torch.uint8:
            levels = unpack_fp4_from_uint8(codes, len(codes), 2 * codes.shape[1])
        else:
            levels = unpack_from_int32(codes, 4, parts[_SHAPE].tolist())
        size = sum(part.nbytes for part in parts.values())
        yield layer + "weight", name, size, quantize(levels.float(), table, 1.0)

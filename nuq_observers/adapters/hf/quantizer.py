"""The steps that transformers takes to quantize, save, reload and dequantize a model."""

import functools
import json
from typing import Any

import torch
from torch import Tensor, nn
from transformers import modeling_utils
from transformers.quantizers import HfQuantizer, register_quantizer

from nuq_observers._support.pickling import PACKAGE, pickled
from nuq_observers.adapters.hf import options
from nuq_observers.calibrate.pipeline import Job
from nuq_observers.model.dequantization import dequantize
from nuq_observers.model.plan import LayerPlan, Plan
from nuq_observers.model.preparation import require_float_model
from nuq_observers.model.rules import Rules
from nuq_observers.nn.equalization import ACTIVATION
from nuq_observers.nn.kinds import weight_names
from nuq_observers.nn.names import join
from nuq_observers.nn.packed import packed_weights
from nuq_observers.storage import checkpoint, loading


def contents(model: Any, keep_vars: bool = False) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata of a folder's files."""
    manifest, tensors = checkpoint.describe(model), model.state_dict(keep_vars=keep_vars)
    ours = checkpoint.tensor_names(manifest)
    manifest["aliases"] = {k: v for k, v in checkpoint.aliases(model).items() if k in ours}
    tensors = {key: t for key, t in tensors.items() if key not in manifest["aliases"]}
    for name, layer in model.named_modules(remove_duplicate=False):
        for key, weight in packed_weights(layer).items():
            tensors[join(name, key)] = torch.zeros(1, dtype=weight.dtype)
    tensors[checkpoint.HINT] = torch.zeros(1)
    return tensors, {checkpoint.MANIFEST_KEY: json.dumps(manifest)}


@register_quantizer(options.METHOD)
class Quantizer(HfQuantizer):
    """Each packed weight leaves a stub of one value under its float name.

    The stubs stand in while transformers loads. Without this class their shapes make it fail, where
    it would fill missing weights with random numbers.
    """

    quantization_config: Any
    is_trainable = is_compileable = True
    _plan: Plan | None = None

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        """The last step before transformers looks for the weights."""
        request = vars(modeling_utils).get("auto_conversion")
        if request is not None and getattr(request, "func", None) is not _unless_ours:
            vars(modeling_utils)["auto_conversion"] = functools.partial(_unless_ours, request)

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        model._weight_conversions = []  # The manifest has the model's own names, not older ones.
        return contents(model)

    def update_weight_conversions(self, conversions: Any, *args: Any, **kwargs: Any) -> Any:
        # A stub cannot be transposed or split.
        renamings = [each for each in conversions if not hasattr(each, "operations")]
        return renamings if self.pre_quantized else conversions

    def param_element_size(self, model: Any, name: str, param: Tensor) -> float:
        """`device_map="auto"` must see a stub as large as its packed weight."""
        layer, _, key = name.rpartition(".")
        planned = None if self._plan is None else self._plan.layers.get(layer)
        if planned is None or key not in planned.weights:
            return param.element_size()
        return planned.weights[key].nbytes

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        model = dequantize(model, inplace=True)
        return model if dtype is None else model.to(dtype)

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if not self.pre_quantized:
            self._fresh = _watch_fresh_weights(model)
            return
        paths = kwargs.get("checkpoint_files") or []
        if not paths or not all(str(path).endswith(".safetensors") for path in paths):
            raise ValueError(
                "a model that nuq_observers quantized loads only from its safetensors files"
            )
        with loading.open_shards(paths) as shards, loading.reading(paths[0]):
            reader = loading.Reader(shards)
            self._plan = plan = reader.plan(model, place=_places(model, reader.manifest).get)
        _tie(model, plan)
        for name, planned in plan.layers.items():
            layer = model.get_submodule(name)
            for key in planned.weights:
                layer._parameters[key] = nn.Parameter(getattr(layer, key).new_empty(1))
            # transformers still has to fill buffers that no file holds, as Gemma's embed_scale.
            layer._is_hf_initialized = not layer._non_persistent_buffers_set
        parts = (f"{ACTIVATION}.bias" if part == "bias" else part for part in checkpoint.PARTS)
        ours = {rf"\.({'|'.join(parts)})$", checkpoint.HINT}
        ignored = model._keys_to_ignore_on_load_unexpected
        model._keys_to_ignore_on_load_unexpected = ours.union(ignored)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if not self.pre_quantized:
            given = self.quantization_config
            self.quantization_config = options.NuqConfig.from_dict(given.to_dict())
            require_float_model(model)
            fresh = (key.rpartition(".") for key in self.__dict__.pop("_fresh"))
            skip = {n for n, _, key in fresh if key in weight_names(model.get_submodule(n))}
            rules = Rules.of(options.rules_of(given, model), skip)
            recipe, batches = options.resolve(
                model, given.calibration, given.recipe, prefers_columns=given.column_scales
            )
            return Job(rules, recipe).run(model, batches, inplace=True)
        plan = self.__dict__.pop("_plan")
        for name, planned in plan.layers.items():
            for key, weight in planned.weights.items():
                stub: Tensor = getattr(model.get_submodule(name), key)
                if stub.is_meta:
                    raise ValueError(f"layer {name!r} is packed, and cannot be offloaded")
                weight.to(stub.device, stub.dtype)
        plan.place_activations(model, lambda parameter: parameter.device)
        plan.apply(model)
        return model


pickled(Quantizer, f"{PACKAGE}.hf")


def _unless_ours(request: Any, *args: Any, **kwargs: Any) -> Any:
    """`request` has the hub open a pull request that converts pickled weights."""
    if (kwargs.get("user_agent") or {}).get("quant") == options.METHOD:
        return None, kwargs.get("revision"), False  # No converted file, and no shards.
    return request(*args, **kwargs)


def _watch_fresh_weights(model: Any) -> set[str]:
    """Fills with the keys that get random values. transformers tells a quantizer none of them."""
    fresh: set[str] = set()
    shapes = {key: parameter.shape for key, parameter in model.named_parameters()}

    def noting(keys: Any, *args: Any, **kwargs: Any) -> Any:
        del model._move_missing_keys_from_meta_to_device
        for key, parameter in model.named_parameters():
            if parameter.shape != shapes.get(key, parameter.shape):
                raise ValueError(
                    f"{key!r} has another shape in the checkpoint than in the model. While it "
                    "quantizes, transformers can replace such a weight only from version 5.23 on."
                )
        fresh.update(set(keys) - model.all_tied_weights_keys.keys())
        return model._move_missing_keys_from_meta_to_device(keys, *args, **kwargs)

    model._move_missing_keys_from_meta_to_device = noting
    return fresh


def _places(model: Any, manifest: dict[str, Any]) -> dict[str, str]:
    """The model's name for each module of the file. Under another head, some have none."""
    names = {*manifest["layers"], *(name.rpartition(".")[0] for name in manifest["activations"])}
    names.update(manifest.get("products", ()))
    own, prefix = dict(model.named_modules(remove_duplicate=False)), model.base_model_prefix + "."
    places = {
        name: found
        for name in names
        for found in (prefix + name, name.removeprefix(prefix), name)
        if found in own
    }
    if not places:
        raise ValueError(
            "the model has none of its layers. It was saved from another architecture."
        )
    return places


def _tie(model: Any, plan: Plan) -> None:
    """Packed weights bring their own ties. A new head shares that of its embedding."""
    for target, source in list(model.all_tied_weights_keys.items()):
        (layer, _, key), (other, _, other_key) = target.rpartition("."), source.rpartition(".")
        if layer in plan.layers:
            del model.all_tied_weights_keys[target]
        elif other in plan.layers and other_key in plan.layers[other].weights:
            plan.layers[layer] = LayerPlan({key: plan.layers[other].weights[other_key]})

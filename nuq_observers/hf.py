"""Quantizes in transformers' `from_pretrained`, and saves and reloads through it.

Importing this module registers it with transformers, which must come before a reload.
"""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from nuq_observers import _extras
from nuq_observers.flows import checkpoint, config, loading
from nuq_observers.flows.calibration import quantize_model
from nuq_observers.nn.packed import packed_weights
from nuq_observers.observers.fitted import OptimalObserver

with _extras.required("transformers"):
    from transformers.quantizers import (
        HfQuantizer,
        register_quantization_config,
        register_quantizer,
    )
    from transformers.utils.quantization_config import QuantizationConfigMixin

__all__ = ["NuqConfig"]

_METHOD = "nuq_observers"
# transformers lists this key when it fails on the file's stubs.
_HINT = "import nuq_observers.hf before loading this model"


@register_quantization_config(_METHOD)
class NuqConfig(QuantizationConfigMixin):
    """For ``from_pretrained(name, quantization_config=...)``: optimal levels, without calibration.

    For a better model, call `nuq.quantize_model` with data. Its result has `save_pretrained` too.

    Args:
        bits, group_size: None for `group_size` is a scale for each output channel.
        skip: names and globs of modules that stay float. The output embedding always does.
    """

    def __init__(
        self,
        bits: int = 4,
        group_size: int | None = 64,
        skip: Sequence[str] = (),
        *,
        quant_method: str = _METHOD,
    ) -> None:
        self.quant_method: Any = quant_method
        self.bits, self.group_size = bits, group_size
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        self._qconfig()

    def _qconfig(self) -> Any:
        axis = 0 if self.group_size is None else None
        return config.qconfig(
            OptimalObserver.with_args(bits=self.bits, axis=axis, group_size=self.group_size)
        )


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    """Each packed weight leaves a stub of one value under its float name.

    The stubs stand in while transformers loads. Without this class their shapes make it fail, where
    it would fill missing weights with random numbers.
    """

    quantization_config: Any

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        model._weight_conversions = []  # The manifest has the model's own names, not older ones.
        manifest, tensors = checkpoint.describe(model), model.state_dict()
        ours = checkpoint.tensor_names(manifest)
        manifest["aliases"] = {k: v for k, v in checkpoint.aliases(model).items() if k in ours}
        tensors = {key: t for key, t in tensors.items() if key not in manifest["aliases"]}
        for name, layer in model.named_modules(remove_duplicate=False):
            for key, weight in packed_weights(layer).items():
                tensors[checkpoint.join(name, key)] = torch.zeros(1, dtype=weight.dtype)
        return tensors | {_HINT: torch.zeros(1)}, {checkpoint.MANIFEST_KEY: json.dumps(manifest)}

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if not self.pre_quantized:
            return
        paths = kwargs.get("checkpoint_files") or []
        if not paths or not all(str(path).endswith(".safetensors") for path in paths):
            raise ValueError(
                "a model that nuq_observers quantized loads only from its safetensors files"
            )
        with loading.reading(paths[0]), contextlib.ExitStack() as stack:
            reader = loading.Reader([stack.enter_context(safe_open(path, "pt")) for path in paths])
            self._plan = reader.plan(model)
        for name, planned in self._plan.layers.items():
            layer = model.get_submodule(name)
            for key in planned.weights:
                layer._parameters[key] = nn.Parameter(getattr(layer, key).new_empty(1))
            layer._is_hf_initialized = True
        for target in _tied_stubs(model, reader.manifest):
            del model.all_tied_weights_keys[target]
        ignored = model._keys_to_ignore_on_load_unexpected or []
        ours = rf"\.({'|'.join(checkpoint.PARTS)})$"
        model._keys_to_ignore_on_load_unexpected = {*ignored, ours, _HINT}

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if not self.pre_quantized:
            head = model.get_output_embeddings()
            skip = self.quantization_config.skip + [
                n for n, m in model.named_modules() if m is head
            ]
            return quantize_model(
                model, self.quantization_config._qconfig(), skip=skip, inplace=True
            )
        plan = self.__dict__.pop("_plan")
        for name, planned in plan.layers.items():
            for key, weight in planned.weights.items():
                stub: Tensor = getattr(model.get_submodule(name), key)
                if stub.is_meta:
                    raise ValueError(f"layer {name!r} is packed, and cannot be offloaded")
                weight.to(stub.device, stub.dtype)
        for name, (quantizer, _) in plan.activations.items():
            quantizer.to(
                next(model.get_submodule(name.rpartition(".")[0]).parameters(), model).device
            )
        plan.apply(model)
        return model


def _tied_stubs(model: Any, manifest: dict[str, Any]) -> list[str]:
    return [
        key for key in model.all_tied_weights_keys if key.rpartition(".")[0] in manifest["layers"]
    ]


def _adopt(model: Any) -> None:
    """Makes `save_pretrained` work on a model that our own flows converted."""
    packed = [weight for layer in model.modules() for weight in packed_weights(layer).values()]
    if not isinstance(getattr(model, "hf_quantizer", None), _Quantizer):
        # This describes the first layer. The file's manifest has the truth about all.
        options = NuqConfig(packed[0].matrix.bits, packed[0].group_size) if packed else NuqConfig()
        model.config.quantization_config, model.hf_quantizer = options, _Quantizer(options)

"""A model's configuration, under the keys that llama.cpp's converter gives it."""

import warnings
from collections.abc import Iterator
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from nuq_observers.targets.gguf import header
from nuq_observers.targets.gguf.architectures import Layout

_ROPE_KEYS = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
_ROPE_KEYS |= {"low_freq_factor", "high_freq_factor"}
_PHI_ROPE_KEYS = {"partial_rotary_factor", "long_factor", "short_factor", "attention_factor"}
_ROPE_DEFAULTS = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}
_SLIDES, _SEES_ALL = "sliding_attention", "full_attention"
_BLOCKS_OF_27B = {"gemma2": 46, "gemma3": 62}  # llama.cpp scales the queries of these otherwise.
# The keys that change the outputs and do not show in the tensors' shapes, and their defaults.
_UNSEEN = {
    "attention.head_count": None,
    "attention.layer_norm_rms_epsilon": None,
    "attention.causal": True,
    "rope.freq_base": 1e4,
    "rope.freq_base_swa": 1e4,
    "rope.scaling.factor": 1,
    "rope.scaling.attn_factor": 1,
    "expert_used_count": 0,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
}


class Settings:
    """It refuses what llama.cpp cannot run."""

    def __init__(self, layout: Layout) -> None:
        self.config, self.architecture = config, _ = layout.config, layout.architecture
        self.name, self.head_width = layout.architecture.name, layout.head_width
        rope = config.rope_parameters.get(_SEES_ALL, config.rope_parameters)
        self.rope = {key: value for key, value in rope.items() if value is not None}
        self.window_rope = config.rope_parameters.get(_SLIDES)
        for setting in self._unsupported():
            raise ValueError(f"llama.cpp cannot run a {config.model_type} model with {setting}")

    def own_tensors(self) -> dict[str, Tensor]:
        """Those that the model has no parameter for."""
        if self.rope["rope_type"] == "longrope":
            factors = {
                f"rope_factors_{k}.weight": self.rope[f"{k}_factor"] for k in ("long", "short")
            }
            return {name: torch.tensor(own, device="cpu").float() for name, own in factors.items()}
        if self.rope["rope_type"] != "llama3":
            return {}
        exponents = torch.arange(0, self.head_width, 2, device="cpu") / self.head_width
        scaled = self._rope_of_transformers()[0].cpu()
        return {"rope_freqs.weight": (self.rope["rope_theta"] ** -exponents / scaled).float()}

    def describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_context_length(self._context_length())
        self._describe_arithmetic(writer)

    def require_same(self, path: Any, fields: dict[str, Any], tensors: header.Tensors) -> None:
        """Refuses a file with other settings than the model's."""
        self._describe_arithmetic(writer := gguf.GGUFWriter(None, self.name))
        keys = {f"{self.name}.{key}": default for key, default in _UNSEEN.items()}
        pairs = {
            key: [side[key].value if key in side else default for side in (fields, *writer.kv_data)]
            for key, default in {"general.architecture": None, **keys}.items()
        }
        for key, own in self.own_tensors().items():
            theirs = header.values(tensors[key]).tolist() if key in tensors else None
            pairs[key] = [theirs, own.tolist()]
        for key, (theirs, ours) in pairs.items():
            if not _are_close(theirs, ours):
                raise ValueError(
                    f"{key} is {theirs} in {path}, and {ours} in the model: it holds another one"
                )

    def _describe_arithmetic(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        if getattr(config, "head_dim", None) and self.name != "phi3":
            writer.add_key_length(self.head_width)
            writer.add_value_length(self.head_width)
        if getattr(config, "is_causal", None) is False:
            writer.add_causal_attention(False)
        if self.name == "llama":
            writer.add_vocab_size(config.vocab_size)
        if config.model_type in ("mixtral", "qwen3_moe"):
            writer.add_expert_count(config.num_experts)
            writer.add_expert_used_count(config.num_experts_per_tok)
        if self.name == "qwen3moe":
            writer.add_expert_feed_forward_length(config.moe_intermediate_size)
        if self.name == "phi3":
            writer.add_sliding_window(config.sliding_window or 0)
        if self.architecture.window_period:
            self._describe_gemma(writer)
        self._describe_rope(writer)

    def _describe_gemma(self, writer: gguf.GGUFWriter) -> None:
        config, period = self.config, self._window_period()
        if config.attn_logit_softcapping:
            writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
        if config.final_logit_softcapping:
            writer.add_final_logit_softcapping(config.final_logit_softcapping)
        if period == 1 and self.name == "gemma3":
            return
        writer.add_sliding_window(config.sliding_window)
        if period and period != self.architecture.window_period:
            writer.add_sliding_window_pattern(period)

    def _describe_rope(self, writer: gguf.GGUFWriter) -> None:
        rope, kind = self.rope, self.rope["rope_type"]
        if self.name != "gemma2" or rope["rope_theta"] != _UNSEEN["rope.freq_base"]:
            writer.add_rope_freq_base(rope["rope_theta"])
        if self.window_rope:
            writer.add_rope_freq_base_swa(self.window_rope["rope_theta"])
        if self.name in ("llama", "phi3"):
            share = rope.get("partial_rotary_factor", 1)
            writer.add_rope_dimension_count(int(self.head_width * share))
        if kind in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
            writer.add_rope_scaling_factor(rope["factor"])
        if kind in ("yarn", "longrope"):
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        elif self.name == "phi3":
            writer.add_rope_scaling_orig_ctx_len(self.config.original_max_position_embeddings)
        if kind == "longrope":
            writer.add_rope_scaling_attn_factors(self._rope_of_transformers()[1])
        for key in ("beta_fast", "beta_slow"):
            if kind == "yarn" and key in rope:
                getattr(writer, f"add_rope_scaling_yarn_{key}")(rope[key])

    def _rope_of_transformers(self) -> tuple[Tensor, float]:
        """The frequencies, and the factor for queries and keys."""
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        return ROPE_INIT_FUNCTIONS[self.rope["rope_type"]](self.config)

    def _window_period(self) -> int | None:
        """None if the blocks that see the whole text follow no period."""
        kinds = list(self.config.layer_types)
        for period in (self.architecture.window_period or 1, *range(1, len(kinds) + 2)):
            if kinds == [_SLIDES if (i + 1) % period else _SEES_ALL for i in range(len(kinds))]:
                return period
        return None

    def _context_length(self) -> int:
        longest = self.config.max_position_embeddings
        window = getattr(self.config, "sliding_window", None) or longest
        slides = _SLIDES in (getattr(self.config, "layer_types", None) or [_SLIDES])
        if window >= longest or not slides or self.architecture.window_period:
            return longest
        if self.name == "phi3":
            warnings.warn(
                f"llama.cpp ignores the sliding window of Phi-3, so its outputs differ after "
                f"{window} tokens.",
                stacklevel=2,
            )
            return longest
        warnings.warn(
            f"llama.cpp has no sliding window for this architecture, so the file's context length "
            f"is the window's {window} tokens, and not {longest}.",
            stacklevel=2,
        )
        return window

    def _unsupported(self) -> Iterator[str]:
        config, rope = self.config, self.rope
        for key, values in self.architecture.fixed.items():
            if (value := getattr(config, key, None)) not in values:
                yield f"{key}={value!r}"
        is_filled = self.head_width * config.num_attention_heads == config.hidden_size
        if self.architecture.heads_fill_width and not is_filled:
            yield f"head_dim={self.head_width}"
        if rope["rope_type"] not in self.architecture.rope_types:
            yield f"rope_type={rope['rope_type']!r}"
        if rope["rope_type"] in ("linear", "yarn") and "factor" not in rope:
            yield "a RoPE scaling that has no factor"
        known = _ROPE_KEYS | _PHI_ROPE_KEYS if self.name == "phi3" else _ROPE_KEYS
        for key in sorted(rope.keys() - known):
            if rope[key] != _ROPE_DEFAULTS.get(key):
                yield f"{key}={rope[key]!r}"
        if self.architecture.window_period:
            yield from self._unsupported_in_gemma()

    def _unsupported_in_gemma(self) -> Iterator[str]:
        config = self.config
        is_27b = config.num_hidden_layers == _BLOCKS_OF_27B[self.name]
        width = config.hidden_size // config.num_attention_heads if is_27b else self.head_width
        if config.query_pre_attn_scalar != width:
            yield f"query_pre_attn_scalar={config.query_pre_attn_scalar}"
        if self._window_period() is None:
            yield f"layer_types={config.layer_types}"
        if self.window_rope and self.window_rope["rope_type"] != "default":
            yield "a scaled RoPE in its sliding windows"
        for key in ("attn_logit_softcapping", "final_logit_softcapping"):
            if self.name == "gemma2" and not getattr(config, key):
                yield f"{key}={getattr(config, key)}"


def _are_close(theirs: Any, ours: Any) -> bool:
    are_numbers = all(np.asarray(value).dtype.kind in "iuf" for value in (theirs, ours))
    if are_numbers and np.shape(theirs) == np.shape(ours):
        return np.allclose(theirs, ours, 1e-4, 0)
    return bool(theirs == ours)

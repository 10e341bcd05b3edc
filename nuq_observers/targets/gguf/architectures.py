"""What llama.cpp must be told of each architecture, and which variants it can run."""

import warnings
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor

_QKV = "attn_q", "attn_k", "attn_v"
_ROPE_KEYS = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
_ROPE_KEYS |= {"low_freq_factor", "high_freq_factor"}
_SETTINGS = (
    "attention.head_count",
    "attention.layer_norm_rms_epsilon",
    "rope.freq_base",
    "rope.scaling.factor",
)
_ROPE_DEFAULTS = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}


class Architecture(NamedTuple):
    """One of llama.cpp's.

    Attributes:
        biases: the tensors that may have one.
        interleaves: whether RoPE turns neighbouring outputs of a head. transformers pairs each
            output in the first half with one in the second.
        rope_types: transformers' names for the scalings that it has.
        heads_fill_width: whether all heads together must be as wide as the model.
    """

    name: str
    biases: tuple[str, ...] = ()
    interleaves: bool = False
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")
    heads_fill_width: bool = False


_LLAMA = Architecture(
    "llama",
    (*_QKV, "attn_output", "ffn_gate", "ffn_up", "ffn_down"),
    interleaves=True,
    rope_types=("default", "linear", "yarn", "llama3"),
)
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": Architecture("qwen2", _QKV, heads_fill_width=True),
    "qwen3": Architecture("qwen3"),
}


class Layout:
    """A configuration of transformers, as GGUF has it. It refuses what llama.cpp cannot run."""

    def __init__(self, config: Any) -> None:
        if config.model_type not in ARCHITECTURES:
            raise ValueError(
                f"the architecture is {config.model_type!r}, and only {', '.join(ARCHITECTURES)} "
                "are supported in GGUF"
            )
        self.config, self.architecture = config, ARCHITECTURES[config.model_type]
        width, heads = config.hidden_size, config.num_attention_heads
        self.head_width = getattr(config, "head_dim", None) or width // heads
        self.rope = {key: v for key, v in config.rope_parameters.items() if v is not None}
        own = next(k for k, v in gguf.MODEL_ARCH_NAMES.items() if v == self.architecture.name)
        self._names = gguf.get_tensor_name_map(own, config.num_hidden_layers)
        for setting in self._unsupported():
            raise ValueError(f"llama.cpp cannot run a {config.model_type} model with {setting}")

    def tensor_name(self, name: str) -> str:
        """GGUF's name for one of the model's weights or biases."""
        found = self._names.get_name(name, try_suffixes=(".weight", ".bias"))
        is_bias = found is not None and found.endswith(".bias")
        if found is None or (is_bias and found.split(".")[-2] not in self.architecture.biases):
            raise ValueError(f"llama.cpp's {self.architecture.name} has no place for {name!r}")
        return found

    def row_order(self, tensor_name: str, rows: int) -> Tensor | slice:
        """The model's row for each of GGUF's."""
        if not self.architecture.interleaves or tensor_name.split(".")[-2] not in _QKV[:2]:
            return slice(None)
        return torch.arange(rows, device="cpu").view(-1, 2, self.head_width // 2).mT.flatten()

    def own_tensors(self) -> dict[str, Tensor]:
        """Those that the model has no parameter for."""
        if self.rope["rope_type"] != "llama3":
            return {}
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        scaled = ROPE_INIT_FUNCTIONS["llama3"](self.config)[0].cpu()
        exponents = torch.arange(0, self.head_width, 2, device="cpu") / self.head_width
        return {"rope_freqs.weight": (self.rope["rope_theta"] ** -exponents / scaled).float()}

    def describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_context_length(self._context_length())
        self._describe_arithmetic(writer)

    def settings(self) -> dict[str, Any]:
        """The metadata that changes a model's outputs and does not show in its tensors' shapes."""
        self._describe_arithmetic(writer := gguf.GGUFWriter(None, self.architecture.name))
        found = {key: entry.value for key, entry in writer.kv_data[0].items()}
        keys = (f"{self.architecture.name}.{key}" for key in _SETTINGS)
        return {key: found.get(key) for key in ("general.architecture", *keys)}

    def _describe_arithmetic(self, writer: gguf.GGUFWriter) -> None:
        config, rope = self.config, self.rope
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self.head_width)
        writer.add_value_length(self.head_width)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_vocab_size(config.vocab_size)
        writer.add_rope_dimension_count(self.head_width)
        writer.add_rope_freq_base(rope["rope_theta"])
        if rope["rope_type"] in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
            writer.add_rope_scaling_factor(rope["factor"])
        if rope["rope_type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])

    def _context_length(self) -> int:
        longest = self.config.max_position_embeddings
        window = getattr(self.config, "sliding_window", None) or longest
        slides = "sliding_attention" in getattr(self.config, "layer_types", ["sliding_attention"])
        if window >= longest or not slides:
            return longest
        warnings.warn(
            f"llama.cpp has no sliding window for this architecture, so the file's context length "
            f"is the window's {window} tokens, and not {longest}.",
            stacklevel=2,
        )
        return window

    def _unsupported(self) -> list[str]:
        config, rope, found = self.config, self.rope, []
        if config.hidden_act not in ("silu", "swish"):
            found.append(f"hidden_act={config.hidden_act!r}")
        is_filled = self.head_width * config.num_attention_heads == config.hidden_size
        if self.architecture.heads_fill_width and not is_filled:
            found.append(f"head_dim={self.head_width}")
        if rope["rope_type"] not in self.architecture.rope_types:
            found.append(f"rope_type={rope['rope_type']!r}")
        elif rope["rope_type"] in ("linear", "yarn") and "factor" not in rope:
            found.append("a RoPE scaling that has no factor")
        others = {key: value for key, value in rope.items() if key not in _ROPE_KEYS}
        return found + [f"{key}={v!r}" for key, v in others.items() if _ROPE_DEFAULTS.get(key) != v]

"""The architectures that need no template, and where llama.cpp wants each of their tensors."""

from typing import Any, NamedTuple

import gguf
from torch import Tensor

from nuq_observers.targets.gguf.placement import (
    EMBEDDING,
    HEAD,
    Part,
    Place,
    Placement,
    Sources,
    all_rows,
)

_QKV = "attn_q", "attn_k", "attn_v"
_FUSED_EXPERTS = "ffn_gate_up_exps"
# The one that transformers has, and the one that the gguf package knows, of each name that differs.
_RENAMED = {
    "model.language_model.": "model.",
    "experts.gate_up_proj": "experts.gate_up_proj.weight",
    "experts.down_proj": "experts.down_proj.weight",
}


class Architecture(NamedTuple):
    """One of llama.cpp's.

    Attributes:
        biases: the tensors that may have one.
        interleaves: whether RoPE turns neighbouring outputs of a head. transformers pairs each
            output in the first half with one in the second.
        rope_types: transformers' names for the scalings that it has.
        heads_fill_width: whether all heads together must be as wide as the model.
        norm_shift: what the model adds to the weights of its norms, and llama.cpp does not.
        fixed: the settings that it has no key for, with the values that it computes as.
        window_period: every so many blocks one sees the whole text, and the others a window.
    """

    name: str
    biases: tuple[str, ...] = ()
    interleaves: bool = False
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")
    heads_fill_width: bool = False
    norm_shift: int = 0
    fixed: dict[str, tuple[Any, ...]] = {"hidden_act": ("silu", "swish")}  # noqa: RUF012
    window_period: int | None = None


_LLAMA = Architecture(
    "llama",
    (*_QKV, "attn_output", "ffn_gate", "ffn_up", "ffn_down"),
    interleaves=True,
    rope_types=("default", "linear", "yarn", "llama3"),
)
_GEMMA: dict[str, tuple[Any, ...]] = {
    "hidden_activation": ("gelu_pytorch_tanh", "gelu_new"),
    "use_bidirectional_attention": (None, False),
    "is_causal": (None, True),
}
_GEMMA_2 = Architecture(
    "gemma2", rope_types=("default",), norm_shift=1, fixed=_GEMMA, window_period=2
)
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": _LLAMA,
    "qwen2": Architecture("qwen2", _QKV, heads_fill_width=True),
    "qwen3": Architecture("qwen3"),
    "qwen3_moe": Architecture("qwen3moe", fixed=_LLAMA.fixed | {"norm_topk_prob": (True,)}),
    "gemma2": _GEMMA_2,
    "gemma3_text": _GEMMA_2._replace(
        name="gemma3",
        rope_types=("default", "linear"),
        fixed=_GEMMA | {"attn_logit_softcapping": (None,)},
        window_period=6,
    ),
    "phi3": Architecture("phi3", rope_types=("default", "longrope"), heads_fill_width=True),
}


class Unsupported(ValueError):
    """What a template may get round."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"{reason}. For a model that llama.cpp's converter takes, pass the converter's float "
            "file as template="
        )


class Names:
    """GGUF's names for the tensors of a model. An architecture that gguf lacks has none."""

    def __init__(self, architecture: str, blocks: int) -> None:
        known = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
        self._maps = [gguf.get_tensor_name_map(key, blocks) for key in known]

    def of(self, name: str) -> str | None:
        for ours, theirs in _RENAMED.items():
            name = name.replace(ours, theirs)
        return next((own.get_name(name, (".weight", ".bias")) for own in self._maps), None)


class Layout:
    """The tensors of a configuration of transformers, as GGUF has them."""

    def __init__(self, config: Any) -> None:
        self.config = config = config.get_text_config()
        if config.model_type not in ARCHITECTURES:
            raise Unsupported(
                f"the architecture is {config.model_type!r}, and only {', '.join(ARCHITECTURES)} "
                "are built in"
            )
        self.architecture = ARCHITECTURES[config.model_type]
        width, heads = config.hidden_size, config.num_attention_heads
        self.head_width = getattr(config, "head_dim", None) or width // heads
        self._names = Names(self.architecture.name, config.num_hidden_layers)

    def tensor_name(self, name: str) -> str:
        """GGUF's name for one of the model's weights or biases."""
        if name.endswith("experts.gate_up_proj"):  # Few architectures list it, so go by its kin.
            down = self.tensor_name(name.replace("gate_up_proj", "down_proj"))
            return down.replace("ffn_down_exps", _FUSED_EXPERTS)
        found = HEAD if name == "lm_head.weight" else self._names.of(name)  # Gemma 2 lists none.
        is_bias = found is not None and found.endswith(".bias")
        if found is None or (is_bias and found.split(".")[-2] not in self.architecture.biases):
            raise ValueError(f"llama.cpp's {self.architecture.name} has no place for {name!r}")
        return found

    def placement(self, sources: Sources, has_head: bool) -> Placement:
        """Without `has_head`, the embedding serves as the head too."""
        places: dict[str, Place] = {}
        for name, source in sources.items():
            key, shape = self.tensor_name(name), source.shape
            rows, kind = all_rows(source.matrix_shape[0]), key.split(".")[-2]
            if kind == _FUSED_EXPERTS:
                shape, halves = (shape[0], shape[1] // 2, shape[2]), rows.view(shape[0], 2, -1)
                for half, own in zip(("gate", "up"), halves.unbind(1), strict=True):
                    places[key.replace("gate_up", half)] = Place(
                        shape, (Part(name, own.flatten()),)
                    )
                continue
            shift = self.architecture.norm_shift * kind.endswith("norm")
            is_float32 = source.is_vector or kind == "ffn_gate_inp"
            places[key] = Place(shape, (Part(name, self._order(kind, rows)),), shift, is_float32)
        if has_head and self.architecture is _GEMMA_2:
            raise ValueError("llama.cpp cannot run a gemma2 model whose head is not tied")
        if has_head:
            return Placement(places, {})
        head, embedding = places.pop(HEAD), places[EMBEDDING]
        return Placement(places, {head.parts[0].source: embedding.parts[0].source})

    def _order(self, kind: str, rows: Tensor) -> Tensor:
        if self.architecture.interleaves and kind in _QKV[:2]:
            return rows.view(-1, 2, self.head_width // 2).mT.flatten()
        return rows

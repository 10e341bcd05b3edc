"""A file's general metadata: the model's name and card, and its defaults for sampling."""

import re
import warnings
from pathlib import Path
from typing import Any

import gguf
import yaml  # type: ignore[import-untyped]

# transformers' names, and those of `gguf.Metadata`.
_SAMPLING = {"top_k": "top_k", "top_p": "top_p", "min_p": "min_p", "temperature": "temp"}
_SAMPLING["repetition_penalty"] = "penalty_repeat"
# These change what is generated, unless they are unset or have this value.
_WITHOUT_A_KEY: dict[str, Any] = {"num_beams": 1, "typical_p": 1, "guidance_scale": 1}
_WITHOUT_A_KEY |= dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "top_h", "penalty_alpha"))
_WITHOUT_A_KEY |= dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens"))
_WITHOUT_A_KEY |= dict.fromkeys(("bad_words_ids", "sequence_bias", "stop_strings"))
_WITHOUT_A_KEY |= dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id"))
_WITHOUT_A_KEY |= dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config"))
_PHI_3 = re.compile("(phi)-?(3)", re.IGNORECASE)


def describe(writer: gguf.GGUFWriter, model: Any, strips_as_phi_3: bool) -> None:
    """The writer must know its tensors. llama.cpp tells Phi-3's tokenizer by the file's name."""
    counts, origin = writer.get_total_parameter_count(), model.name_or_path
    path = Path(origin).resolve() if origin else None
    found = gguf.Metadata.apply_metadata_heuristic(
        gguf.Metadata(), _card(path), {}, path, counts[0]
    )
    found.name = str(found.name or "")
    if not strips_as_phi_3:
        found.name = _PHI_3.sub(r"\1 \2", found.name)
    elif not _PHI_3.search(found.name):
        found.name = f"{found.name} (Phi-3)".strip()
    found.size_label = found.size_label or gguf.size_label(*counts)
    for ours, theirs in _SAMPLING.items():
        setattr(found, f"sampling_{theirs}", getattr(model.generation_config, ours, None))
    writer.add_type(gguf.GGUFType.MODEL)
    found.set_gguf_meta_model(writer)
    for entry in writer.kv_data[0].values():  # A card may have a number for any text.
        if entry.type is gguf.GGUFValueType.STRING:
            entry.value = str(entry.value)
        elif entry.type is gguf.GGUFValueType.ARRAY:
            entry.value = list(map(str, entry.value))


def require_keys(generation_config: Any) -> None:
    for key, neutral in _WITHOUT_A_KEY.items():
        if (value := getattr(generation_config, key, None)) and value != neutral:
            raise ValueError(
                f"GGUF has no key for {key}={value!r}, so llama.cpp would generate other text: "
                "remove it from the model's generation_config"
            )


def _card(folder: Path | None) -> dict[str, Any]:
    try:
        return gguf.Metadata.load_model_card(folder)
    except (OSError, UnicodeError, yaml.YAMLError) as error:
        warnings.warn(f"the file gets nothing from {folder}/README.md: {error}", stacklevel=2)
        return {}

"""Calls llama.cpp's converter. It needs its own gguf package, and so a process of its own."""

import contextlib
import json
import os
import sys
from pathlib import Path
from unittest import mock


def convert(folder, out, dtype, splitter, flags):
    """The converter knows a way to split text by a hash of real tokens, so a tiny one is named."""
    sys.path.insert(0, os.environ["LLAMA_CPP_SOURCE"])
    import convert_hf_to_gguf
    from conversion.base import TextModel

    _as_on_the_hub(folder)
    named = mock.patch.object(TextModel, "get_vocab_base_pre", return_value=splitter)
    arguments = ["convert", str(folder), "--outfile", str(out), "--outtype", dtype, *flags]
    with named if splitter else contextlib.nullcontext(), mock.patch("sys.argv", arguments):
        convert_hf_to_gguf.main()


def _as_on_the_hub(folder: Path):
    """It reads SentencePiece's own file, which transformers 5 no longer saves."""
    from sentencepiece import sentencepiece_model_pb2 as proto

    whole = json.loads((folder / "tokenizer.json").read_text())
    if not whole["model"].get("byte_fallback"):
        return
    made = proto.ModelProto()
    made.trainer_spec.model_type, made.trainer_spec.byte_fallback = proto.TrainerSpec.BPE, True
    for text, index in whole["model"]["vocab"].items():
        kind = "UNKNOWN" if text == "<unk>" else "BYTE" if text.startswith("<0x") else "NORMAL"
        made.pieces.add(piece=text, score=-index, type=kind)
    (folder / "tokenizer.model").write_bytes(made.SerializeToString())
    config = json.loads((path := folder / "tokenizer_config.json").read_text())
    config["added_tokens_decoder"] = {token.pop("id"): token for token in whole["added_tokens"]}
    path.write_text(json.dumps(config))

"""`nuq export`: a saved model as GGUF."""

import argparse
from typing import Any

import nuq_observers as nuq
from nuq_observers.cli import paths
from nuq_observers.cli.arguments import UsageError
from nuq_observers.cli.models import Source, load_saved
from nuq_observers.nn.packed import all_packed_weights


def run(options: argparse.Namespace) -> dict[str, Any]:
    path, out = options.path, options.out
    if paths.is_gguf(path):
        raise ValueError(f"{path} is a GGUF file already")
    if not path.is_dir() and options.base is None:
        raise UsageError(f"{path} holds only weights: name its float model with --base")
    paths.check_output(out, options.force, path)
    is_whole = path.is_dir() and (options.base is None or (path / "tokenizer.json").exists())
    revision = None if is_whole and options.base else options.revision
    name, trusts = str(path) if is_whole else options.base, options.trust_remote_code
    source = Source(name, trusts, is_float=False, revision=revision)
    try:
        tokenizer = source.tokenizer()
    except (OSError, ValueError) as error:
        raise type(error)(f"{error}. --base names a model to take it from.") from error
    model = load_saved(path, source.skeleton, trusts)
    nuq.gguf.export(model, tokenizer, out)
    packed = len(all_packed_weights(model))
    return {"out": str(out), "bytes": paths.size_of(out), "packed_tensors": packed}


def describe(result: dict[str, Any]) -> str:
    size = paths.megabytes(result["bytes"])
    return f"Wrote {result['out']}: {size}, with {result['packed_tensors']} packed tensors."

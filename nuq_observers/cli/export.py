"""`nuq export`: a saved model as GGUF. Also what `nuq quantize` needs of GGUF before its work."""

import argparse
from pathlib import Path
from typing import Any

import torch

import nuq_observers as nuq
from nuq_observers._support import extras
from nuq_observers.cli import outputs, paths
from nuq_observers.cli.arguments import UsageError
from nuq_observers.cli.models import Source, Way, load_saved
from nuq_observers.nn.packed import all_packed_weights
from nuq_observers.storage import files
from nuq_observers.targets import compressed_tensors


def run(options: argparse.Namespace) -> dict[str, Any]:
    path, out = options.path, options.out
    if paths.is_gguf(path):
        raise ValueError(f"{path} is a GGUF file already")
    if compressed_tensors.description_of(path):
        raise ValueError(f"{path} is a compressed-tensors folder: quantize its float model to GGUF")
    if not path.is_dir() and options.base is None:
        raise UsageError(f"{path} holds only weights: name its float model with --base")
    paths.check_output(out, options.force, path, options.template)
    is_whole = path.is_dir() and (options.base is None or (path / "tokenizer.json").exists())
    revision = None if is_whole and options.base else options.revision
    name, trusts = str(path) if is_whole else options.base, options.trust_remote_code
    source = Source(name, trusts, is_float=False, revision=revision)
    tokenizer = template = None
    if options.template:
        if options.base is None:
            raise UsageError("--template is matched with the float model: name it with --base")
        base = Source(options.base, trusts, revision=options.revision)
        template = _matched(options.template, base, base.dtype, out)
    else:
        try:
            tokenizer = source.tokenizer()
        except (OSError, ValueError) as error:
            raise type(error)(f"{error}. --base names a model to take it from.") from error
    model = load_saved(path, source.skeleton, trusts)
    nuq.gguf.export(model, tokenizer, out, template=template)
    packed = len(all_packed_weights(model))
    return {"out": str(out), "bytes": paths.size_of(out), "packed_tensors": packed}


def describe(result: dict[str, Any]) -> str:
    size = paths.megabytes(result["bytes"])
    return f"Wrote {result['out']}: {size}, with {result['packed_tensors']} packed tensors."


def for_quantizing(
    options: argparse.Namespace, source: Source, tokenizer: Any, way: Way
) -> tuple[Any, list[str]]:
    """Any template, and the modules that must stay float. It refuses what `export` would."""
    if not outputs.is_gguf(options):
        if options.template:
            raise UsageError("--template needs an --out that ends in .gguf")
        return None, []
    with extras.required("gguf"):
        from nuq_observers.targets.gguf import writing

    template = options.template and _matched(options.template, source, way.dtype, options.out)
    try:
        return template, writing.check(source.skeleton, tokenizer, template)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{error}. An --out without .gguf gives a transformers folder.") from error


def _matched(path: Path, source: Source, dtype: torch.dtype | None, out: Path) -> Any:
    files.check_source(path)
    with source.opened(Way(torch.device("cpu"), dtype, True), out.resolve().parent) as model:
        return nuq.gguf.Template(path, model)

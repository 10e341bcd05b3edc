"""What the options of `nuq quantize` ask it to write."""

import argparse
from pathlib import Path

from nuq_observers.cli import mixing
from nuq_observers.cli.arguments import UsageError
from nuq_observers.targets.compressed_tensors import SCHEMES
from nuq_observers.targets.gguf import mixes
from nuq_observers.targets.gguf.blocks import TYPES


def each(options: argparse.Namespace) -> list[argparse.Namespace]:
    """The options of each. With several formats, each adds its name to that of `--out`."""
    names = list(dict.fromkeys(mixes.ALIASES.get(name, name) for name in options.formats or ()))
    out, suffix = options.out, options.out.suffix * is_gguf(options)
    if out.suffix.lower() in (".safetensors", ".bin", ".pt", ".onnx"):
        raise UsageError(f"--out must name a .gguf file or a folder, and not a {out.suffix} file")
    if len({name in SCHEMES for name in names}) > 1:
        raise UsageError("--format takes llama.cpp's mixes or vLLM's schemes, and not both at once")

    def named(name: str) -> Path:
        whole = out if out.name.strip(".") else out.resolve()
        return whole.with_name(f"{whole.name.removesuffix(suffix)}-{name.upper()}{suffix}")

    changes = [
        {"format": name, "out": named(name) if names[1:] else out} for name in names or [None]
    ]
    return [argparse.Namespace(**vars(options) | own) for own in changes]


def is_gguf(options: argparse.Namespace) -> bool:
    return bool(options.out.suffix.lower() == ".gguf")


def beside(out: Path, suffix: str) -> Path:
    return out.resolve().with_name(f".{out.resolve().name}.{suffix}")


def block_type(options: argparse.Namespace) -> str | None:
    """None stands for fitted levels, or for a scheme of compressed-tensors."""
    bits, name = options.bits, options.format
    if options.size is not None:
        if bits or name or not is_gguf(options):
            raise UsageError("--size needs an --out that ends in .gguf, and no --bits or --format")
        return mixing.BY_SIZE
    if name in SCHEMES:
        if is_gguf(options) or bits not in (None, 4) or options.embedding not in (None, "float"):
            raise UsageError(f"--format {name} writes a folder, with 4 bits and a float embedding")
        return None
    if name is None:
        return mixes.FOR_BITS[bits or 4] if is_gguf(options) else None
    if bits not in (None, own := TYPES[mixes.MIXES[name].usual].bits):
        raise UsageError(f"--format {name} has {own} bits, and --bits is {bits}")
    return str(name)

"""Quantizes to llama.cpp's block types, and writes the result as a GGUF file."""

from nuq_observers._support import extras

with extras.required("gguf"):
    from nuq_observers.targets.gguf.blocks import PRESETS, preset
    from nuq_observers.targets.gguf.folding import fold_column_scales
    from nuq_observers.targets.gguf.mixes import mix
    from nuq_observers.targets.gguf.template import Template
    from nuq_observers.targets.gguf.writing import export

__all__ = ["PRESETS", "Template", "export", "fold_column_scales", "mix", "preset"]

"""Quantizes to llama.cpp's block types, and writes the result as a GGUF file."""

from nuq_observers import _extras

with _extras.required("gguf"):
    from nuq_observers.gguf.blocks import PRESETS, preset
    from nuq_observers.gguf.writing import export

__all__ = ["PRESETS", "export", "preset"]

"""Quantizes in transformers' `from_pretrained`, and saves and reloads through it.

Importing this package registers it with transformers, which must come before a reload.
"""

from nuq_observers import _extras

with _extras.required("transformers"):
    from nuq_observers.hf import models, quantizer
    from nuq_observers.hf.folders import quantize_to_folder
    from nuq_observers.hf.options import NuqConfig
    from nuq_observers.hf.sampling import sample_batches
    from nuq_observers.hf.text import text_batches

__all__ = ["NuqConfig", "quantize_to_folder", "sample_batches", "text_batches"]

_Quantizer = quantizer.Quantizer  # Models that were pickled whole refer to it by this name.
models.extend_transformers()

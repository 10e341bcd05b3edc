"""Quantizes in transformers' `from_pretrained`, and saves and reloads through it.

Importing this module registers it with transformers, which must come before a reload.
"""

from nuq_observers._support import extras, pickling

with extras.required("transformers"):
    from transformers.utils.versions import require_version

    require_version("transformers>=5.20", "pip install --upgrade transformers")
    from nuq_observers.adapters.hf import quantizer as quantizer
    from nuq_observers.adapters.hf.folders import quantize_to_folder
    from nuq_observers.adapters.hf.options import NuqConfig
    from nuq_observers.adapters.hf.sampling import sample_batches
    from nuq_observers.adapters.hf.text import text_batches

__all__ = ["NuqConfig", "quantize_to_folder", "sample_batches", "text_batches"]
__getattr__ = pickling.finder(__name__)

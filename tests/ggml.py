"""A packed tensor as ggml's bytes, for the `gguf` package to decode."""

import gguf
import torch

from nuq_observers.targets.gguf.blocks import TYPES


def decoded(name, packed):
    rows, kind = TYPES[name].to_bytes(packed), gguf.GGMLQuantizationType[name.upper()]
    return torch.from_numpy(gguf.dequantize(rows.numpy(), kind))

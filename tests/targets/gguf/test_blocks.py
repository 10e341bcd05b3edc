"""The bytes of every block type, against the gguf package."""

import ggml
import gguf
import numpy as np
import pytest
import torch
from helpers import assert_same_bits, train
from torch import nn

import nuq_observers as nuq
from nuq_observers.targets.gguf.blocks import TYPES

NOT_NATIVE = [name for name, own in TYPES.items() if not own.format.is_native]


@pytest.mark.parametrize("name", NOT_NATIVE)
def test_any_bytes_are_read_as_the_gguf_package_reads_them_and_written_back(name):
    kind = gguf.GGMLQuantizationType[name.upper()]
    width, size = gguf.GGML_QUANT_SIZES[kind]
    rows = torch.randint(256, (64, 2 * size), dtype=torch.uint8)
    with np.errstate(invalid="ignore"):
        expected = torch.from_numpy(gguf.dequantize(rows.numpy(), kind))
    is_finite = expected.isfinite().all(1)
    packed = TYPES[name].from_bytes(rows[is_finite])
    assert TYPES[name].width == width and is_finite.sum() > 32
    assert_same_bits(packed.dequantize(), expected[is_finite])
    assert TYPES[name].to_bytes(packed).equal(rows[is_finite])


@pytest.mark.parametrize("name", NOT_NATIVE)
def test_each_flow_gives_the_gguf_package_our_very_bits(name):
    model, batches = nn.Sequential(nn.Linear(512, 16)), list(torch.randn(4, 64, 512).cumsum(2) / 16)
    model[0].weight.data[3] = 0
    model[0].weight.data[4:8, :64] *= 1e-3  # Their integer scales are zero.
    model[0].weight.data[8].abs_()
    qconfig, quiet = nuq.qconfig(nuq.gguf.preset(name)), {"progress": False}
    blind = nuq.quantize_model(model, qconfig, **quiet)
    aware = nuq.quantize_model(model, qconfig, batches, output_aware=True, **quiet)
    tuned = nuq.distill(blind, model, batches, steps=12, **quiet)
    trained = nuq.convert(train(nuq.prepare_qat(model, qconfig), batches, 1e-3))
    for each in (blind, aware, tuned, trained):
        assert_same_bits(ggml.decoded(name, each[0].packed()), each[0].weight.detach() * 1)

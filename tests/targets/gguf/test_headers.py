"""A header is believed only as far as the file bears it out."""

import struct

import gguf
import numpy as np
import pytest

from nuq_observers.targets.gguf import reading

Value, Type = gguf.GGUFValueType, gguf.GGMLQuantizationType


def text(value):
    return struct.pack("<Q", len(value)) + value


def array(kind, count):
    return text(b"a") + struct.pack("<IIQ", Value.ARRAY, kind, count)


def tensor(name, offset, shape=(16,), kind=Type.F32):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def header(fields=(), tensors=(), counts=None):
    start = struct.pack("<4sIQQ", b"GGUF", 3, *counts or (len(tensors), len(fields)))
    return b"".join([start, *fields, *tensors])


def alignment(kind, value):
    return text(b"general.alignment") + struct.pack("<II", kind, value)


@pytest.mark.parametrize(
    ("cause", "start", "size"),
    [
        ("past the end", header([array(Value.UINT8, 2**32)]), 49),
        ("past the end", header([array(Value.FLOAT64, 2**61)]), 999),
        ("past the end", header([struct.pack("<Q", 2**63)]), 999),
        ("too many", header([array(Value.STRING, 2**26)]), 2**30),
        ("too many", header(counts=(0, 2**40)), 999),
        ("too many", header(counts=(2**40, 0)), 999),
        ("array of arrays", header([array(Value.ARRAY, 1)]), 999),
        ("'a' twice", header([array(Value.UINT8, 0)] * 2), 999),
        ("'x' twice", header(tensors=[tensor(b"x", 0), tensor(b"x", 64)]), 999),
        ("overlaps", header(tensors=[tensor(b"x", 0), tensor(b"y", 0)]), 999),
        ("overlaps", header(tensors=[tensor(b"x", 32), tensor(b"y", 0)]), 999),
        ("not aligned", header(tensors=[tensor(b"x", 4)]), 999),
        ("past the end", header(tensors=[tensor(b"x", 2**64 - 32)]), 999),
        ("past the end", header(tensors=[tensor(b"x", 0, (2**32, 2**32))]), 999),
        ("5 dimensions", header(tensors=[tensor(b"x", 0, (1,) * 5)]), 999),
        ("block size", header(tensors=[tensor(b"x", 0, (16, 2), Type.Q8_0)]), 999),
        ("alignment", header([alignment(Value.UINT32, 0)]), 999),
        ("alignment", header([alignment(Value.FLOAT32, 1)]), 999),
        ("little-endian", struct.pack(">4sIQQ", b"GGUF", 3, 0, 0), 999),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_lie_is_refused(cause, start, size, tmp_path):
    with (path := tmp_path / "x.gguf").open("wb") as file:
        file.write(start)
        file.truncate(size)
    with pytest.raises(ValueError, match=f"cannot load .*{cause}"):
        reading.contents(path)


def test_a_true_file_reads_as_in_the_gguf_package(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "x.gguf", "llama")
    writer.add_custom_alignment(64)
    for number, values in enumerate((["a", "", "ü"], [1.5, 2.5], [True], [7])):
        writer.add_array(f"list{number}", values)
    values = np.random.default_rng(0).normal(size=(3, 2, 32)).astype(np.float32)
    for kind in (Type.F32, Type.F16, Type.BF16, Type.Q5_1, Type.Q8_0):
        writer.add_tensor(kind.name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    ours, theirs = reading.contents(path)[0], gguf.GGUFReader(path).tensors
    assert list(ours) == [each.name for each in theirs]
    for own, other in zip(ours.values(), theirs, strict=True):
        expected = gguf.dequantize(other.data, other.tensor_type)
        assert own.data.nbytes == other.n_bytes and own.shape == values.shape
        assert np.array_equal(own.values(slice(None)), expected)

"""Feeds damaged checkpoints and messages to their readers. `make fuzz` runs it under ASan.

Each input must give a ValueError that says what is wrong, or something that works.
"""

import faulthandler
import json
import math
import random
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch
from helpers import mlp

import nuq_observers as nuq
from nuq_observers import bfp, compress

SECONDS_EACH = 20
ODD = [None, -1, 0, 1, 3, 64, 2**31, 2**70, 0.5, math.nan, "x", [], {}, [[1]], {"a": 1}, True]
ODD += ["float16", "float8_e4m3fn", "input", "output", "0", "2.bias", [32, 16], [10**12, 16]]
DTYPES = [torch.uint8, torch.int64, torch.bool, torch.float16, torch.float64, torch.float8_e4m3fn]


def spoil_bytes(data, rng, head):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        place = rng.randrange(min(len(data), rng.choice([head, len(data)])) or 1)
        length = rng.choice([1, 1, 1, 4, 8])
        new = rng.choice(
            [rng.randbytes(length)] * 5 + [b"\xff" * length, bytes(length), b"", b"99"]
        )
        data[place : place + length] = new
    return data


def spoil_manifest(node, rng):
    key = rng.choice(list(node))
    if isinstance(node[key], dict) and node[key] and rng.random() < 0.85:
        spoil_manifest(node[key], rng)
    elif rng.random() < 0.1:
        del node[key]
    else:
        node[key] = rng.choice(ODD)


def spoil_tensor(tensor, rng):
    flat = tensor.flatten()
    choices = flat[:1], flat[:0], flat.repeat(2), tensor[None], flat[0], flat.float().flip(0)
    return rng.choice([*choices, tensor.float().to(rng.choice(DTYPES))]).clone()


def checkpoints(rng, count, folder):
    x, path, samples = torch.randn(8, 16), Path(folder, "model"), []
    grouped = nuq.APoTObserver.with_args(bits=3, group_size=8)
    for weight, activation, recipe in (
        (grouped, nuq.OptimalObserver.with_args(axis=1), None),
        (nuq.OptimalObserver.with_args(bits=2, per_channel_levels=True), grouped, "best"),
        (bfp.preset("nvfp4"), bfp.preset("mxfp6"), None),
    ):
        qconfig = nuq.qconfig(weight, activation)
        nuq.save(nuq.quantize_model(mlp(), qconfig, [x], recipe=recipe, progress=False), path)
        with safetensors.safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
            samples.append((path.read_bytes(), file.metadata()["nuq_observers"], tensors))

    def attempt():
        whole, text, tensors = rng.choice(samples)
        manifest, name, kind = json.loads(text), rng.choice(list(tensors)), rng.randrange(3)
        if kind == 0:
            spoil_manifest(manifest, rng)
        elif kind == 1:
            tensors = tensors | {name: spoil_tensor(tensors[name], rng)}
        data = safetensors.torch.save(tensors, {"nuq_observers": json.dumps(manifest)})
        path.write_bytes(spoil_bytes(whole, rng, 8) if kind == 2 else data)
        try:
            model = nuq.load(mlp(), path)
        except ValueError as error:
            assert str(error).startswith("cannot load"), error
            return False
        for layer, shape in ((model[0], (32, 16)), (model[2], (4, 32))):
            assert layer.weight.shape == shape
            try:
                layer.float()(torch.ones(2, shape[1]))
            except (
                ValueError
            ) as error:  # Only an input can show that an activation's axis is wrong.
                assert "axis" in str(error), error
        return True

    return run(attempt, count)


def messages(rng, count):
    samples = []
    for name in compress.METHODS:
        for shape, dtype in (((5, 260), torch.float32), ((37,), torch.float16)):
            x = torch.randn(shape).to(dtype).index_fill(-1, torch.tensor([3]), math.inf)
            compressor = compress.create(name)
            samples.append((compressor, x, compressor.compress(x).to_tensor().numpy().tobytes()))

    def attempt():
        compressor, x, whole = rng.choice(samples)
        data = spoil_bytes(whole, rng, 100)
        if len(data) > 17 and rng.random() < 0.8:  # Or few would get past the first check.
            data[9:17] = len(data).to_bytes(8, "little")
        try:
            message = compress.Message.from_tensor(
                torch.frombuffer(data, dtype=torch.uint8).clone()
            )
            result = compressor.decompress(message)
        except ValueError as error:
            assert "message" in str(error), error
            return False
        assert (result.shape, result.dtype) == (x.shape, x.dtype)
        return True

    return run(attempt, count)


def run(attempt, count):
    """How many inputs were accepted."""
    accepted = 0
    try:
        for _ in range(count):
            faulthandler.dump_traceback_later(SECONDS_EACH, exit=True, file=sys.__stderr__)
            accepted += attempt()
    finally:
        faulthandler.cancel_dump_traceback_later()
    return accepted


if __name__ == "__main__":
    total, generator = int(sys.argv[1]), random.Random(int(sys.argv[2]))
    assert nuq.backend() != "reference"
    with tempfile.TemporaryDirectory() as temporary:
        print(f"{checkpoints(generator, total, temporary)} of {total} checkpoints loaded")
    print(f"{messages(generator, 5 * total)} of {5 * total} messages were read")

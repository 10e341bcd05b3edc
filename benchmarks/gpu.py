"""The CUDA kernels beside a copy, torch's fake-quantize and a float Linear."""

import copy
from collections.abc import Iterator

import timing
import torch
from linear import WIDTH, converted
from rounding import NF4, rounding_work
from torch import nn

import nuq_observers as nuq


def elementwise() -> Iterator[list[str]]:
    x = torch.randn(2**16, 2**10, device="cuda")  # Far larger than the L2 cache.
    scale, zero = (
        torch.tensor(0.4, device="cuda"),
        torch.zeros((), dtype=torch.int32, device="cuda"),
    )
    observing, levels = nuq.FakeQuantize(refit_every=10**9).cuda(), NF4.cuda()
    packed = nuq.quantize(x, levels, group_size=64)
    on = torch.ones(1, dtype=torch.int64, device="cuda")
    work = rounding_work(x) | {
        "`dequantize`": packed.dequantize,
        "A FakeQuantize that observes": lambda: observing(x),
        "`bfp.quantize`, tile 24": lambda: nuq.bfp.quantize(x, 7, tile=24),
        "torch": lambda: torch._fake_quantize_per_tensor_affine_cachemask_tensor_qparams(
            x, scale, zero, on, -8, 7
        ),
    }
    # Bytes moved, as a share of a float32 copy's. Observing reads the tensor twice more.
    traffic = {"16 levels, bfloat16": 0.5, "`dequantize`": 0.57, "A FakeQuantize that observes": 2}
    times = timing.race_on_gpu({"copy": x.clone, **work})
    for name in list(work)[:-1]:
        share = traffic.get(name, 1) * times["copy"] / times[name]
        yield [name, f"{share:.0%}", f"{times['torch'] / times[name]:.2f}"]


def products(bits: int) -> list[str]:
    layer = nn.Linear(WIDTH, WIDTH, bias=False, device="cuda", dtype=torch.float16)
    # Many layers in a row, or the weight would stay in the L2 cache.
    layer, packed = (
        nn.Sequential(*(copy.deepcopy(one) for _ in range(48)))
        for one in (layer, converted(layer, bits))
    )
    ratios = []
    for rows in (1, 8, 512):
        x = torch.randn(rows, WIDTH, device="cuda", dtype=torch.float16)
        times = timing.race_on_gpu(
            {"float": lambda x=x: layer(x), "ours": lambda x=x: packed(x)}, 2
        )
        ratios.append(f"{times['float'] / times['ours']:.2f}")
    return [f"{bits} bits", *ratios]


@torch.no_grad()
def main() -> None:
    timing.set_up("cuda")
    header = [
        "2^26 values",
        "Share of the copy bandwidth",
        "Times faster than torch's fake-quantize",
    ]
    timing.print_table(header, elementwise())
    header = ["Linear, times faster than float16", "1 row", "8 rows", "512 rows"]
    timing.print_table(header, map(products, (2, 3, 4, 8)))


if __name__ == "__main__":
    main()

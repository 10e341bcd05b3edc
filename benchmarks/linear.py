"""A converted Linear, beside the float layer and torch's own int4 product."""

import functools
from collections.abc import Iterator

import timing
import torch
from torch import nn

import nuq_observers as nuq

WIDTH, SMALL_WIDTH, GROUP = 4096, 576, 64
BITS, DTYPES = (2, 3, 4, 8), (torch.bfloat16, torch.float32)


def converted(layer: nn.Linear, bits: int) -> nn.Module:
    qconfig = nuq.qconfig(nuq.OptimalObserver.with_args(bits=bits, group_size=GROUP))
    return nuq.quantize_model(layer, qconfig, progress=False)


def measure(width: int, dtype: torch.dtype, counts: list[int]) -> Iterator[list[str]]:
    """Torch's operator has no vector path for float32, and so always gets bfloat16."""
    layer, aten = nn.Linear(width, width, bias=False, dtype=dtype), torch.ops.aten
    layers = {"float": layer} | {f"{bits}": converted(layer, bits) for bits in BITS}
    codes = aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (width, width)).int(), 1)
    weight = codes, GROUP, torch.rand(width // GROUP, width, 2).bfloat16()
    for rows in counts:
        x = torch.randn(rows, width, dtype=dtype)
        work = {name: functools.partial(each, x) for name, each in layers.items()}
        work["int4"] = functools.partial(aten._weight_int4pack_mm_for_cpu, x.bfloat16(), *weight)
        # Two at a time, or the others would push their weights out of the cache.
        pairs = [*((f"{bits}", "int4") for bits in BITS), ("4", "float")]
        times = (timing.race({name: work[name] for name in pair}, 0.5).values() for pair in pairs)
        title = f"{width} x {width}, {str(dtype).removeprefix('torch.')}", str(rows)
        yield [*title, *(f"{ours / peer:.2f}" for ours, peer in times)]


@torch.no_grad()
def main() -> None:
    timing.set_up()
    header = [
        "Time / torch's int4",
        "Rows",
        *(f"{b} bits" for b in BITS),
        "4 bits / the float layer",
    ]
    sizes = (WIDTH, [1, 4, 16, 128]), (SMALL_WIDTH, [1])
    cases = ((width, dtype, rows) for dtype in DTYPES for width, rows in sizes)
    timing.print_table(header, (row for case in cases for row in measure(*case)))


if __name__ == "__main__":
    main()

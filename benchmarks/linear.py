"""A converted Linear, beside float32 and torch's own int4 product."""

import functools

import timing
import torch
from torch import nn

import nuq_observers as nuq

WIDTH, SMALL_WIDTH, GROUP = 4096, 576, 64


def converted(layer: nn.Linear, bits: int) -> nn.Module:
    qconfig = nuq.qconfig(nuq.OptimalObserver.with_args(bits=bits, group_size=GROUP))
    return nuq.quantize_model(layer, qconfig, progress=False)


def measure(layer: nn.Linear, packed: dict[int, nn.Module], rows: int) -> list[str]:
    x, aten = torch.randn(rows, WIDTH), torch.ops.aten
    codes = aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (WIDTH, WIDTH)).int(), 1)
    scales, narrow = torch.rand(WIDTH // GROUP, WIDTH, 2), x.bfloat16()
    narrow_scales = scales.bfloat16()
    work = {"float": lambda: layer(x)}
    work |= {f"{bits}": lambda module=module: module(x) for bits, module in packed.items()}
    work["bfloat16"] = lambda: aten._weight_int4pack_mm_for_cpu(narrow, codes, GROUP, narrow_scales)
    if rows == 1:  # It has no vector path for float32, and would take minutes.
        work["float32"] = lambda: aten._weight_int4pack_mm_for_cpu(x, codes, GROUP, scales)
    times = timing.race(work, seconds=4)
    ratios = [
        f"{times['float'] / seconds:.2f}" for name, seconds in times.items() if name != "float"
    ]
    return [str(rows), *ratios, *[""] * (rows > 1)]


@torch.no_grad()
def main() -> None:
    timing.set_up()
    layer = nn.Linear(WIDTH, WIDTH, bias=False)
    packed = {bits: converted(layer, bits) for bits in (2, 3, 4, 8)}
    peers = "torch's int4, bfloat16 input", "torch's int4, float32 input"
    header = ["Times faster than float32, by rows", *(f"{bits} bits" for bits in packed), *peers]
    timing.print_table(header, (measure(layer, packed, rows) for rows in (1, 2, 4, 8, 16, 64, 512)))

    small, x = nn.Linear(SMALL_WIDTH, SMALL_WIDTH, bias=False), torch.randn(1, SMALL_WIDTH)
    layers = {"float": small, "packed": converted(small, 4)}
    times = timing.race({name: functools.partial(each, x) for name, each in layers.items()})
    print(
        f"{SMALL_WIDTH} x {SMALL_WIDTH}, 4 bits, one row: {times['float'] / times['packed']:.2f} "
        f"times as fast as float32, which takes {1e6 * times['float']:.0f} us"
    )


if __name__ == "__main__":
    main()

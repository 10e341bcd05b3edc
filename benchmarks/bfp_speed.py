"""The speed of block floating point, beside a copy and torch's Adam."""

from functools import partial

import timing
import torch
from torch import nn

from nuq_observers import bfp

SHAPE = 4096, 4096


def adam(cls: type, **options: object) -> object:
    parameters = [nn.Parameter(torch.randn(1024, 1024)) for _ in range(16)]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return cls(parameters, **options).step


def main() -> None:
    timing.set_up()
    x = torch.randn(SHAPE)
    contenders = {
        f"Tile {tile}, {rounding}": partial(bfp.quantize, x, 7, tile=tile, rounding=rounding)
        for tile in (24, 0)
        for rounding in ("nearest", "stochastic")
    }
    times = timing.race({"clone": x.clone, **contenders}, 4)
    rows = ([name, f"{times[name] / times['clone']:.2f}"] for name in contenders)
    timing.print_table(["`bfp.quantize`, 4096 x 4096", "Time / `clone()`"], rows)

    rows = []
    for fused in (False, True):
        ours = partial(adam, bfp.BFPAdam, mant_bits=7, tile=24, fused=fused or None)
        steps = [adam(torch.optim.Adam, fused=fused or None)]
        steps += [ours(weight_mant_bits=bits) for bits in (None, 15)]
        plain, *others = timing.race(dict(zip("abc", steps, strict=True)), 4).values()
        rows.append(["`fused=True`" if fused else "Default", *(f"{t / plain:.2f}" for t in others)])
    timing.print_table(["`BFPAdam`'s step / torch's", "7 bits", "With a copy of 15"], rows)


if __name__ == "__main__":
    main()

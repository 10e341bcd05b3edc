"""The variance, size and speed of each compressor, on a transformer block's real gradient."""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import language
import timing
import torch
from torch import Tensor

from nuq_observers import compress

BITS, BLOCK = 3, "model.layers.15"
WITH_ZERO = ("q", "qinf", "nuq")
WHOLE = ("qsgd", "sparse", "top_k", "one_bit", "bucket_uniform", "none")


def gradients(text: Path) -> list[Tensor]:
    """Those of two batches."""
    model = language.load_model().requires_grad_(False)
    parameters = list(model.get_submodule(BLOCK).requires_grad_().parameters())
    losses = (model(batch, labels=batch).loss for batch in language.read_windows(text, 8).split(4))
    return [
        torch.cat([g.flatten() for g in torch.autograd.grad(loss, parameters)]) for loss in losses
    ]


def measure(name: str, earlier: Tensor, x: Tensor, **options: object) -> list[str]:
    """An adaptive method is fitted to the earlier gradient."""
    compressor, refit = compress.create(name, **options), ""
    if hasattr(compressor, "refit"):
        seconds = []
        for _ in range(5):
            compressor.observe(earlier)
            start = time.perf_counter()
            compressor.refit()
            seconds.append(time.perf_counter() - start)
        refit = f"{1000 * sorted(seconds)[2]:.0f}"

    def round_trip(tensor: Tensor) -> Tensor:
        return compressor.decompress(compressor.compress(tensor))

    error = sum((round_trip(x) - x).square().sum() for _ in range(4)) / 4 / x.square().sum()
    bits, predicted = 8 * compressor.compress(x).nbytes / len(x), compressor.expected_variance(x)
    return [f"{error:.3g}", f"{predicted:.3g}", f"{bits:.3f}", times_clone(round_trip, x), refit]


def times_clone(run: Callable[[Tensor], object], x: Tensor) -> str:
    """On the gradient, which the cache may hold, and on five of it, which it cannot."""
    ratios = []
    for tensor in (x, x.repeat(5)):
        times = timing.race({"clone": tensor.clone, "run": partial(run, tensor)}, 0.5)
        ratios.append(f"{times['run'] / times['clone']:.1f}")
    return ", ".join(ratios)


def plain_qsgd(x: Tensor) -> Tensor:
    """In PyTorch's own operators, and without packing."""
    buckets = x[: len(x) // 8192 * 8192].view(-1, 8192)
    step = buckets.norm(dim=1, keepdim=True) / 3
    return (buckets / step).add_(torch.rand_like(buckets)).floor_().to(torch.int8) * step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="UTF-8 text for the gradients")
    arguments = parser.parse_args()
    timing.set_up()
    earlier, x = gradients(arguments.text)

    def rows() -> Iterator[list[str]]:
        for name in compress.METHODS:
            if name in WHOLE:
                yield [f"`{name}`", "", *measure(name, earlier, x)]
                continue
            for size in (8192, 1024) if name in ("qinf", "alq", "optimal", "rotated") else (8192,):
                for zero in (False, True)[: 1 + (name in WITH_ZERO)]:
                    table = {"zero": zero} if name in WITH_ZERO else {}
                    cells = measure(name, earlier, x, bits=BITS, bucket_size=size, **table)
                    yield [f"`{name}`" + ", with zero" * zero, str(size), *cells]

    print(f"{len(x)} values\n")
    header = ["Relative variance", "Predicted", "Bits a value", "Time / `clone()`", "Refit, ms"]
    timing.print_table(["", "Bucket", *header], rows())
    print(f"QSGD in plain PyTorch: {times_clone(plain_qsgd, x)} times clone()")


if __name__ == "__main__":
    main()

"""The time of rounding, as a multiple of the time of a copy."""

import timing
import torch

import nuq_observers as nuq


def measure(size: int) -> list[str]:
    x, levels, scale = torch.randn(size), nuq.levels.nf4(), torch.tensor(3.0)
    times = timing.race(
        {
            "clone": x.clone,
            "ours": lambda: nuq.fake_quantize(x, levels, scale),
            "torch": lambda: torch.fake_quantize_per_tensor_affine(x, 0.4, 0, -8, 7),
        },
        seconds=6,
    )
    ratios = times["ours"] / times["clone"], times["torch"] / times["ours"]
    return [f"2^{size.bit_length() - 1}", *(f"{ratio:.2f}x" for ratio in ratios)]


def main() -> None:
    timing.set_up()
    header = ["Values", "Time / `clone()`", "Faster than torch's fake-quantize"]
    timing.print_table(header, map(measure, (2**20, 2**24)))


if __name__ == "__main__":
    main()

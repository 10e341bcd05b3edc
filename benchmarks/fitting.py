"""The fitters against exact answers: ckwrap's k-means, and variances found by quadrature."""

import ckwrap
import numpy as np
import timing
import torch
from torch import Tensor

import nuq_observers as nuq

COUNT = 1_000_000
# The least variance of stochastic rounding for N(0, sigma) truncated to [-1, 1], at 2, 3, 4 bits.
LEAST_VARIANCES = {
    0.01: (0.000471661, 2.24996e-05, 3.29015e-06),
    0.1: (0.0169633, 0.00167561, 0.000291556),
    0.3: (0.0570441, 0.00899736, 0.00187494),
}


def squared_error(x: Tensor, levels: Tensor) -> float:
    return float((nuq.fake_quantize(x, levels, 1.0) - x).double().square().mean())


def against_ckwrap(name: str, x: Tensor) -> list[str]:
    values = x.double().numpy()
    exact = torch.from_numpy(ckwrap.ckmeans(values, 16).centers)
    excess = squared_error(x, nuq.fit_levels(x, 4)) / squared_error(x, exact) - 1
    times = timing.race(
        {"ours": lambda: nuq.fit_levels(x, 4), "ckwrap": lambda: ckwrap.ckmeans(values, 16)}
    )
    speed = times["ckwrap"] / times["ours"]
    return [name, f"{excess:.4%}", f"{times['ours'] * 1e3:.1f} ms", f"{speed:.0f}x"]


def alq_excess(sigma: float, bits: int, least: float) -> str:
    x = np.linspace(-1, 1, 200_001)
    density = np.exp(-0.5 * (x / sigma) ** 2)
    options = {"rounding": "stochastic", "weight": torch.from_numpy(density), "bounds": (-1, 1)}
    levels = nuq.fit_levels(torch.from_numpy(x), bits, method="alq", **options).double().numpy()
    upper = np.searchsorted(levels, x).clip(1)
    variance = np.average((x - levels[upper - 1]) * (levels[upper] - x), weights=density)
    return f"{variance / least - 1:.3%}"


def main() -> None:
    timing.set_up()
    families = {
        "Gaussian": torch.distributions.Normal(0.0, 1.0),
        "Laplace": torch.distributions.Laplace(0.0, 1.0),
        "Student-t, 3 degrees": torch.distributions.StudentT(3.0),
    }
    timing.print_table(
        ["10^6 values, 16 levels", "MSE above ckwrap's", "Time", "Faster than ckwrap"],
        (against_ckwrap(name, family.sample((COUNT,))) for name, family in families.items()),
    )
    timing.print_table(
        ["`alq`: variance above the optimum", "2 bits", "3 bits", "4 bits"],
        (
            [f"sigma = {sigma}", *(alq_excess(sigma, *case) for case in enumerate(least, 2))]
            for sigma, least in LEAST_VARIANCES.items()
        ),
    )


if __name__ == "__main__":
    main()

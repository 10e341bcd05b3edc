"""An observer of your own: mu-law levels, in post-training quantization and in QAT."""

import torch
from torch import Tensor, nn

import nuq_observers as nuq


class MuLawObserver(nuq.NonUniformObserverBase):
    """Companded levels, with the curvature that suits the data."""

    def place_levels(self, values: Tensor, weights: Tensor) -> Tensor:
        def levels(mu: float) -> Tensor:
            steps = torch.linspace(-1 if values[0] < 0 else 0, 1, 2**self.bits)
            return steps.sign() * ((1 + mu) ** steps.abs() - 1) / mu * values.abs().max()

        def error(table: Tensor) -> Tensor:
            return weights @ (values[:, None] - table).square().amin(1)

        return min(map(levels, (0.5, 1, 3, 7, 15, 63, 255)), key=error)


def main() -> None:
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 8)), torch.randn(512, 32)
    qconfig = nuq.qconfig(MuLawObserver.with_args(bits=4, axis=0), MuLawObserver)
    target = model(x).detach()

    quantized = nuq.quantize_model(model, qconfig, [x], progress=False)
    prepared = nuq.prepare_qat(model, qconfig)
    optimizer = torch.optim.Adam(prepared.parameters(), 1e-3)
    for _ in range(100):
        optimizer.zero_grad()
        nn.functional.mse_loss(prepared(x), target).backward()
        optimizer.step()

    for name, result in (("PTQ", quantized), ("QAT", nuq.convert(prepared))):
        print(f"{name}: the output is off by {(result(x) - target).norm() / target.norm():.1%}")


if __name__ == "__main__":
    main()

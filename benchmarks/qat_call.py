"""One training call of a FakeQuantize, beside torch's fused module and a copy."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import timing
import torch
import torch.ao.quantization as ao
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import nuq_observers as nuq

LEARNED = {"learn_scale": True, "learn_levels": True}
CASES: dict[str, dict[str, Any]] = {
    "Activation, per tensor": {"role": "activation", "momentum": 0.05},
    "Activation, per channel": {"role": "activation", "momentum": 0.05, "axis": 0},
    "Activation, groups of 64": {"role": "activation", "momentum": 0.05, "group_size": 64},
    "Activation, learned": {"role": "activation", **LEARNED},
    "Weight, per tensor": {"role": "weight"},
    "Weight, per channel": {"role": "weight", "axis": 0},
    "Weight, groups of 64": {"role": "weight", "group_size": 64},
    "Weight, per channel, learned": {"role": "weight", "axis": 0, **LEARNED},
}


class Operators(TorchDispatchMode):
    """Counts all but views and allocations."""

    count = 0

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.count += not function.is_view and "empty" not in function.name()
        return function(*args, **kwargs or {})


def torchs(options: dict[str, Any]) -> nn.Module:
    """It has no groups and learns nothing, so groups meet its module for channels."""
    if "axis" in options or "group_size" in options:
        return ao.default_fused_per_channel_wt_fake_quant()
    return ao.default_fused_act_fake_quant()


def ours(options: dict[str, Any], x: Tensor) -> nn.Module:
    (module := nuq.FakeQuantize(refit_every=10**9, **options).to(x.device))(x)
    return module


def operators(module: nn.Module, x: Tensor) -> str:
    incoming = torch.ones_like(x)
    with Operators() as forward:
        out = module(x)
    with Operators() as backward:
        torch.autograd.grad(out, [x, *module.parameters()], incoming)
    return f"{forward.count} and {backward.count}"


def repeated(module: nn.Module, x: Tensor) -> Callable[[], object]:
    return lambda: [module(x) for _ in range(50)]


def calls() -> Iterator[list[str]]:
    shapes = (2, 64), (64, 64), (4096, 4096)
    small, square, large = (torch.randn(shape, requires_grad=True) for shape in shapes)
    for name, options in CASES.items():
        few = [
            timing.race(
                {"ours": repeated(ours(options, x), x), "torch": repeated(torchs(options), x)}, 0.5
            )
            for x in (small, square)
        ]
        mine, theirs = ours(options, large), torchs(options)
        many = timing.race(
            {
                "ours": lambda m=mine: m(large),
                "torch": lambda m=theirs: m(large),
                "copy": large.clone,
            }
        )
        ratios = (
            *(times["ours"] / times["torch"] for times in few),
            *(many[key] / many["copy"] for key in ("ours", "torch")),
        )
        yield [name, operators(ours(options, small), small), *(f"{r:.2f}" for r in ratios)]


def refit_times(observer: type, role: str, x: Tensor) -> str:
    """Milliseconds for the first fit, and for the median refit after 31 other steps."""
    options = {"axis": 0} if role == "weight" else {"momentum": 0.05, "offset": False}
    module, seconds = nuq.FakeQuantize(observer, refit_every=32, role=role, **options), []
    for _ in range(7 * 32 + 1):
        start = time.perf_counter()
        module(x)
        seconds.append(time.perf_counter() - start)
    return f"{1000 * seconds[0]:.1f}, then {1000 * sorted(seconds[32::32])[3]:.1f}"


def graphs() -> int:
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    observer, compiled = nuq.OptimalObserver, []
    model = nuq.prepare_qat(model, nuq.qconfig(observer.with_args(axis=0), observer))
    model = torch.compile(model, backend=lambda graph, inputs: compiled.append(graph) or graph)
    for _ in range(70):
        model(torch.randn(8, 16)).sum().backward()
    return len(compiled)


def main() -> None:
    timing.set_up()
    header = ["A training call", "Operators, forward and backward", "128 values: time / torch's"]
    timing.print_table([*header, "64 x 64", "2^24 values: time / `clone()`", "Torch's"], calls())
    x = torch.randn(256, 1024)
    for observer in (nuq.AMQObserver, nuq.APoTObserver):  # Imports and caches come first.
        refit_times(observer, "weight", x[:8])
    observers = (
        nuq.OptimalObserver,
        nuq.ALQObserver,
        nuq.AMQObserver,
        nuq.QuantileObserver,
        nuq.APoTObserver,
    )
    rows = (
        [f"`{cls.__name__}`", *(refit_times(cls, role, x) for role in ("weight", "activation"))]
        for cls in observers
    )
    timing.print_table(["A step that fits, ms", "Weight", "Activation"], rows)
    print(f"A two-layer W4A4 MLP compiles into {graphs()} graph over 70 training steps.")


if __name__ == "__main__":
    main()

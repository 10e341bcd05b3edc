"""The time of rounding and of observing, beside a copy and beside what a user has today."""

import argparse
from collections.abc import Callable, Iterator

import timing
import torch
import torch.ao.quantization as ao
from torch import Tensor

import nuq_observers as nuq
from nuq_observers import compat

SIZES = 2**20, 2**24
NF4, SCALE = nuq.levels.nf4(), torch.tensor(3.0)
Work = dict[str, Callable[[], object]]


def rounding_work(x: Tensor) -> Work:
    """Every kind of rounding, on a float32 matrix."""
    levels, scale, half = NF4.to(x.device), SCALE.to(x.device), x.bfloat16()
    row_scales, many = x.abs().amax(1), nuq.levels.uniform(8).to(x.device)
    return {
        "16 levels": lambda: nuq.fake_quantize(x, levels, scale),
        "16 levels, per channel": lambda: nuq.fake_quantize(x, levels, row_scales, axis=0),
        "16 levels, group-64 scales computed": lambda: nuq.fake_quantize(x, levels, group_size=64),
        "16 levels, bfloat16": lambda: nuq.fake_quantize(half, levels, scale),
        "16 levels, stochastic": lambda: nuq.fake_quantize(x, levels, scale, rounding="stochastic"),
        "256 levels": lambda: nuq.fake_quantize(x, many, scale),
    }


def peer_work(x: Tensor) -> Work:
    levels = NF4.tolist()

    @torch.compile(dynamic=False)
    def where_chain(x: Tensor, scale: Tensor) -> Tensor:
        scaled, out = x / scale, torch.full_like(x, levels[0])
        for lower, upper in zip(levels, levels[1:]):  # noqa: B905, RUF007
            out = torch.where(scaled > (lower + upper) / 2, upper, out)
        return out * scale

    middles = (NF4[1:] + NF4[:-1]) / 2
    return {
        "torch's uniform fake-quantize": lambda: torch.fake_quantize_per_tensor_affine(
            x, 0.4, 0, -8, 7
        ),
        "Compiled `torch.where` chain, 16 levels": lambda: where_chain(x, SCALE),
        "`bucketize`, 16 levels": lambda: NF4[torch.bucketize(x / SCALE, middles)] * SCALE,
    }


def against_a_copy(x: Tensor) -> Iterator[tuple[str, str]]:
    for name, run in (rounding_work(x) | peer_work(x)).items():
        times = timing.race({"copy": x.clone, name: run})
        yield name, f"{times[name] / times['copy']:.2f}"


def against_peers(x: Tensor) -> Iterator[tuple[str, str]]:
    import bitsandbytes.functional as bnb

    uniform, chain, _ = peer_work(x).values()
    ours, theirs, nearest = (
        nuq.OptimalObserver(),
        ao.HistogramObserver(),
        rounding_work(x)["16 levels"],
    )
    pairs = {
        "16 levels, against torch's uniform fake-quantize": (nearest, uniform),
        "16 levels, against the compiled chain": (nearest, chain),
        "NF4 `quantize` and `dequantize`, against bitsandbytes": (
            lambda: nuq.quantize(x, NF4, group_size=64).dequantize(),
            lambda: bnb.dequantize_4bit(*bnb.quantize_4bit(x, blocksize=64, quant_type="nf4")),
        ),
        "An observer's `forward`, against `HistogramObserver`": (
            lambda: ours(x),
            lambda: theirs(x),
        ),
    }
    for name, pair in pairs.items():
        yield name, speed_up(*pair)


def speed_up(ours: Callable[[], object], theirs: Callable[[], object]) -> str:
    times = timing.race({"ours": ours, "theirs": theirs})
    return f"{times['theirs'] / times['ours']:.2f}"


def small_calls() -> Iterator[tuple[str, str]]:
    x = torch.randn(64)
    modules = [nuq.FakeQuantize(), ao.FakeQuantize(), ao.FusedMovingAvgObsFakeQuantize()]
    for module in modules:
        module(x)
        module.disable_observer()
    for peer in modules[1:]:
        yield f"`{type(peer).__name__}`", speed_up(lambda: modules[0](x), lambda peer=peer: peer(x))


def compat_calls() -> Iterator[tuple[str, str]]:
    x, observer = torch.rand(2**20), compat.APoTObserver(b=8, k=2)
    observer(x)
    parameters = observer.calculate_qparams(signed=False)
    work = {
        "`quantize_APoT`": lambda: compat.quantize_APoT(x, *parameters),
        "`quant_dequant_APoT`": lambda: compat.quant_dequant_APoT(x, *parameters),
    }
    for name, seconds in timing.race(work).items():
        yield name, f"{seconds / len(x) * 1e9:.0f}"


def growth() -> Iterator[tuple[str, str, str]]:
    small, large = (torch.randn(rows, 4096) for rows in (2048, 20480))
    observer = nuq.OptimalObserver()
    works = {
        "`fake_quantize`": lambda x: nuq.fake_quantize(x, NF4, group_size=64),
        "`quantize`": lambda x: nuq.quantize(x, NF4, group_size=64),
        "An observer's `forward`": observer,
    }
    for name, work in works.items():
        runs = {"small": lambda work=work: work(small), "large": lambda work=work: work(large)}
        times = timing.race(runs)
        memory = (f"{timing.peak_memory(run) / 2**20:.0f}" for run in runs.values())
        yield name, f"{times['large'] / times['small']:.1f}", " and ".join(memory)


def by_size(title: str, measure: Callable[[Tensor], Iterator[tuple[str, str]]]) -> None:
    columns = [dict(measure(torch.randn(size // 1024, 1024))) for size in SIZES]
    header = [title, *(f"2^{size.bit_length() - 1}" for size in SIZES)]
    timing.print_table(header, ([name, *(c[name] for c in columns)] for name in columns[0]))


def main() -> None:
    tables = {
        "copy": lambda: by_size("Time / a float32 `clone()`", against_a_copy),
        "peers": lambda: by_size("Times faster", against_peers),
        "small": lambda: timing.print_table(["Frozen, 64 values", "Times faster"], small_calls()),
        "compat": lambda: timing.print_table(["`compat`, 8 bits", "ns a value"], compat_calls()),
        "growth": lambda: timing.print_table(
            ["From 2^23 values to ten times that", "Time grows by", "Added memory, MiB"], growth()
        ),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", choices=tables, action="append", help="by default, all")
    chosen = parser.parse_args().table or tables
    timing.set_up()
    for name in chosen:
        tables[name]()


if __name__ == "__main__":
    main()

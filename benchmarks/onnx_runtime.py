"""`export_onnx` in ONNX Runtime: timm's models beside its own int8 quantizer, or one Linear."""

import argparse
import functools
import tempfile
import types
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import collages
import onnxruntime
import timing
import timm_accuracy
import timm_models
import torch
from onnxruntime import quantization
from torch import Tensor, nn

import nuq_observers as nuq
from nuq_observers import export_onnx

WIDTH, GROUP, ROWS = 4096, 64, (1, 16, 512)
APOT = nuq.APoTObserver.with_args(axis=0)
UINT8 = nuq.FixedLevelsObserver.with_args(levels=torch.arange(256))
FITTED = nuq.OptimalObserver.with_args(axis=0, level_bits=7)
INTEGER = {"Integer, APoT W4A8": nuq.qconfig(APOT), "Integer, fitted W4A8": nuq.qconfig(FITTED)}
CONVERTED = {
    "Converted, APoT W4A8": nuq.qconfig(APOT, UINT8),
    "Converted, fitted W4A8": nuq.qconfig(FITTED, UINT8),
    "Converted, APoT W4A4": nuq.qconfig(APOT, nuq.APoTObserver),
}
NETWORKS = {
    timm_models.RESNET: [*INTEGER, *CONVERTED],
    timm_models.MOBILENET: ["Integer, APoT W4A8", "Converted, APoT W4A8"],
}


def runner(path: Path, threads: int) -> Callable[..., list]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # A session's threads would otherwise keep a core busy through the next one's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options).run


def quantized(model: nn.Module, row: str, seen: Tensor) -> object:
    if row in CONVERTED:
        return nuq.quantize_model(model, CONVERTED[row], seen.split(8), progress=False)
    prepared = nuq.integer.prepare(model, INTEGER[row], seen[:1])
    for batch in seen.split(8):
        prepared(batch)
    return nuq.integer.convert(prepared, progress=False)


def network_files(name: str, seen: Tensor, folder: Path) -> Iterator[tuple[str, Path, str]]:
    """Each row's file, and its difference from the same model in PyTorch."""
    model, args = timm_models.pretrained(name), (seen[:1],)
    options = {"input_names": ["x"], "external_data": False, "verbose": False}
    torch.onnx.export(model, args, plain := folder / "float.onnx", **options)
    yield "float32", plain, ""
    batches = ({"x": x.numpy()} for x in seen.split(1))
    reader = types.SimpleNamespace(get_next=lambda: next(batches, None))
    # With its default of signed activations, half of the convolutions miss the integer kernels.
    unsigned, path = quantization.QuantType.QUInt8, folder / "peer.onnx"
    quantization.quantize_static(plain, path, reader, per_channel=True, activation_type=unsigned)
    yield "ONNX Runtime's quantizer, W8A8", path, ""
    for index, row in enumerate(NETWORKS[name]):
        path = folder / f"{index}.onnx"
        yield row, path, f"{export_onnx(quantized(model, row, seen), args, path, **options):.0e}"


def network_table(name: str, seen: Tensor, unseen: Tensor, threads: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        files = list(network_files(name, seen, Path(folder)))
        runs = {row: runner(path, threads) for row, path, _ in files}
        sizes = {row: path.stat().st_size for row, path, _ in files}
    feeds = [{"x": x.numpy()} for x in unseen.split(1)]
    times = timing.race({k: functools.partial(run, None, feeds[0]) for k, run in runs.items()}, 8)
    predictions = {
        row: torch.cat([torch.from_numpy(run(None, feed)[0]) for feed in feeds]).log_softmax(1)
        for row, run in runs.items()
    }
    header = [name, "ms", "Times faster than float32", "File / float32", "KL", "Difference"]
    rows = (
        [
            row,
            f"{times[row] * 1e3:.1f}",
            f"{times['float32'] / times[row]:.2f}",
            f"{sizes[row] / sizes['float32']:.3f}",
            timm_accuracy.closeness(predictions[row], predictions["float32"])[0],
            difference,
        ]
        for row, _, difference in files
    )
    timing.print_table(header, rows)


def converted(layer: nn.Module, levels: torch.Tensor) -> nn.Module:
    observer = nuq.FixedLevelsObserver.with_args(levels=levels, group_size=GROUP)
    return nuq.quantize_model(layer, nuq.qconfig(observer), progress=False)


def contenders(layer: nn.Module) -> dict[str, tuple[nn.Module, Callable[..., object]]]:
    """The model and the exporter of each row."""
    integers = {
        bits: converted(layer, torch.arange(2.0**bits) - 2 ** (bits - 1)) for bits in (2, 4, 8)
    }
    with_int8 = functools.partial(export_onnx, int8_activations=True)
    return {
        "float32": (layer, torch.onnx.export),
        "Decoded, 4 bits": (integers[4], torch.onnx.export),
        **{f"MatMulNBits, {b} bits": (m, export_onnx) for b, m in integers.items()},
        "MatMulNBits, `uniform(4)`": (converted(layer, nuq.levels.uniform(4)), export_onnx),
        "MatMulBnb4, NF4": (converted(layer, nuq.levels.nf4()), export_onnx),
        **{f"MatMulNBits, {b} bits, int8 input": (m, with_int8) for b, m in integers.items()},
    }


def start(model: nn.Module, export: Callable[..., object]) -> tuple[Callable[..., list], int]:
    """The session's `run`, and the size of its files."""
    with tempfile.TemporaryDirectory() as folder:
        path, args = Path(folder) / "model.onnx", (torch.randn(2, WIDTH),)
        export(model, args, path, input_names=["x"], dynamic_shapes=({0: "rows"},), verbose=False)
        size = sum(file.stat().st_size for file in path.parent.iterdir())
        return runner(path, timing.THREADS), size


def linear_table() -> None:
    runs, table, x = {}, {}, torch.randn(max(ROWS), WIDTH)
    layer = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False)).eval()
    for name, (model, export) in contenders(layer).items():
        runs[name], size = start(model, export)
        found, wanted = torch.from_numpy(runs[name](None, {"x": x[:16].numpy()})[0]), model(x[:16])
        table[name] = [f"{size / 1e6:.1f}", f"{(found - wanted).norm() / wanted.norm():.0e}"]
    for rows in ROWS:
        feed = {"x": x[:rows].numpy()}
        work = {name: functools.partial(run, None, feed) for name, run in runs.items()}
        times = timing.race(work, seconds=12)
        for name, seconds in times.items():
            table[name].append(f"{times['float32'] / seconds:.3g}")
    header = ["Times faster than float32", "MB", "Error against PyTorch"]
    header += [f"{rows} row{'s' * (rows > 1)}" for rows in ROWS]
    timing.print_table(header, ([name, *cells] for name, cells in table.items()))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--linear", action="store_true", help="times a Linear with float input")
    parser.add_argument("--threads", type=int, default=1, help="that run timm's models")
    arguments = parser.parse_args()
    timing.set_up()
    warnings.filterwarnings("ignore", category=DeprecationWarning)
    if arguments.linear:
        print(f"onnxruntime {onnxruntime.__version__}\n")
        return linear_table()
    print(f"onnxruntime {onnxruntime.__version__}, threads: {arguments.threads}\n")
    seen, unseen = collages.collages(32, 128)
    for name in NETWORKS:
        network_table(name, seen, unseen, arguments.threads)


if __name__ == "__main__":
    main()

"""A 4096 x 4096 Linear in ONNX Runtime: float32, decoded on each run, and by its operators."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import onnxruntime
import timing
import torch
from torch import nn

import nuq_observers as nuq
from nuq_observers.targets.onnx import export_onnx

WIDTH, GROUP, ROWS = 4096, 64, (1, 16, 512)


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
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = timing.THREADS
    # A session's threads would otherwise keep a core busy through the next one's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder:
        path, args = Path(folder) / "model.onnx", (torch.randn(2, WIDTH),)
        export(model, args, path, input_names=["x"], dynamic_shapes=({0: "rows"},), verbose=False)
        size = sum(file.stat().st_size for file in path.parent.iterdir())
        return onnxruntime.InferenceSession(path, options).run, size


@torch.no_grad()
def main() -> None:
    timing.set_up()
    print(f"onnxruntime {onnxruntime.__version__}\n")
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


if __name__ == "__main__":
    main()

"""Tokens a second and peak memory for SmolLM2-135M, float against 4-bit. It needs Linux."""

import multiprocessing
import tempfile
import time
from pathlib import Path

import language
import timing
import torch
import torch.ao.quantization as ao
from transformers import AutoConfig, AutoModelForCausalLM, CompileConfig

import nuq_observers as nuq

TOKENS = 48


def generate(path: Path | None, compiles: bool) -> tuple[float, int]:
    """Runs in a process of its own. Memory counts from after the imports, and includes loading."""
    torch.set_num_threads(timing.THREADS)
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(language.MODEL)).eval()
    times = []

    def run() -> None:
        model = language.load_model() if path is None else nuq.load(empty, path)
        options = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "pad_token_id": 0}
        if compiles:
            # The first call compiles the step of decoding, and the best call counts.
            config = CompileConfig(mode="default")
            config._compile_all_devices = True  # Otherwise transformers compiles on GPUs alone.
            options |= {"cache_implementation": "static", "compile_config": config}
        for _ in range(5):
            start = time.perf_counter()
            model.generate(torch.arange(100, 108)[None], do_sample=False, **options)
            times.append(time.perf_counter() - start)

    memory = timing.peak_memory(run)
    return TOKENS / min(times), memory


def main() -> None:
    timing.set_up()
    model, observer = language.load_model(), nuq.OptimalObserver.with_args(bits=4, group_size=64)
    qconfig = nuq.qconfig(observer)
    everything = (
        ao.QConfigMapping().set_global(qconfig).set_object_type(torch.nn.Embedding, qconfig)
    )
    with tempfile.TemporaryDirectory() as folder:
        layers, whole = Path(folder, "layers"), Path(folder, "whole")
        nuq.save(language.quantize(model, observer, progress=False), layers)
        nuq.save(nuq.quantize_model(model, everything, progress=False), whole)
        paths = {
            "float32": (None, False),
            "4 bits, float32 embedding": (layers, False),
            "4 bits, embedding too": (whole, False),
            "float32, static cache and torch.compile": (None, True),
            "4 bits, embedding too, static cache and torch.compile": (whole, True),
        }
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            results = pool.starmap(generate, paths.values(), chunksize=1)
    timing.print_table(
        ["SmolLM2-135M", "Tokens a second", "Against float32", "Peak memory, MB"],
        (
            [name, f"{speed:.1f}", f"{speed / results[0][0]:.2f}", f"{memory / 1e6:.0f}"]
            for name, (speed, memory) in zip(paths, results, strict=True)
        ),
    )


if __name__ == "__main__":
    main()

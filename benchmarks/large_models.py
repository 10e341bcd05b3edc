"""Mixtures of experts, and the time and memory of quantizing large models. It needs Linux."""

import argparse
import ctypes
import multiprocessing
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import timing
import torch
import transformers
from torch import nn

import nuq_observers as nuq
from nuq_observers import hf

Auto = transformers.AutoModelForCausalLM
QCONFIG = nuq.qconfig(nuq.OptimalObserver.with_args(bits=4, group_size=64))
# The shapes of Llama 3.2 1B, which has 16 blocks, and of Llama 3 8B, which has 32.
SMALL = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32}
LARGE = SMALL | {"hidden_size": 4096, "intermediate_size": 14336}
MIXTURES = {
    "mixtral": {"num_local_experts": 8},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 2},
}
Work = Callable[[], object]
Rows = Iterator[list[object]]


def tokens(vocabulary: int, count: int = 16) -> list[torch.Tensor]:
    return list(torch.randint(vocabulary, (count, 2, 256)))


def save_llama(folder: Path, sizes: dict[str, int], blocks: int, vocabulary: int = 128256) -> int:
    """A random model in bfloat16. Returns the size of its files."""
    config = transformers.LlamaConfig(
        **sizes,
        num_hidden_layers=blocks,
        num_key_value_heads=8,
        vocab_size=vocabulary,
        tie_word_embeddings=True,
    )
    Auto.from_config(config, dtype=torch.bfloat16).save_pretrained(folder, max_shard_size="1GB")
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def cost(set_up: Callable[..., Work], *arguments: object) -> tuple[float, int]:
    """The seconds and the added peak of anonymous memory, in a new process.

    Pages of mapped files do not count, as the system drops them when it needs the room.
    """
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    (process := context.Process(target=_work, args=(theirs, set_up, arguments))).start()
    theirs.close()
    ours.recv()
    peak = before = timing.resident("RssAnon", process.pid)
    ours.send("start")
    while not ours.poll(0.001):
        peak = max(peak, timing.resident("RssAnon", process.pid))
    seconds = ours.recv()
    ours.send("end")
    process.join()
    return seconds, peak - before


def _work(pipe: Any, set_up: Callable[..., Work], arguments: tuple[object, ...]) -> None:
    torch.set_num_threads(timing.THREADS)
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # This imports what the work needs, and starts the thread pool.
    nuq.quantize_model(nn.Linear(512, 512), QCONFIG, [torch.randn(512, 512)], progress=False)
    work = set_up(*arguments)
    ctypes.CDLL(None).malloc_trim(0)
    pipe.send("ready")
    pipe.recv()
    start = time.perf_counter()
    work()
    pipe.send(time.perf_counter() - start)
    pipe.recv()


def to_folder(source: Path, batches: int) -> Work:
    assert transformers.LlamaForCausalLM  # It is imported at its first use.
    data, folder = tokens(32000, batches) or None, source.with_name("packed")
    config = hf.NuqConfig(column_scales=False)
    return lambda: hf.quantize_to_folder(source, folder, config, data, progress=False)


def folder_cost(sizes: dict[str, int], blocks: int, batches: int, **options: int) -> list[object]:
    with tempfile.TemporaryDirectory() as folder:
        size = save_llama(source := Path(folder, "float"), sizes, blocks, **options)
        seconds, peak = cost(to_folder, source, batches)
    title = f"{blocks} of width {sizes['hidden_size']}"
    return [title, batches * 512, f"{size / 2**30:.2f}", f"{seconds:.0f}", f"{peak / 2**30:.2f}"]


def wide_layer() -> Work:
    layer = nn.Linear(14336, 4096, bias=False, dtype=torch.bfloat16)
    batches = list(torch.randn(16, 512, 14336, dtype=torch.bfloat16))
    return lambda: nuq.quantize_model(layer, QCONFIG, batches, progress=False)


def within_budget(case: str, budget: int) -> Work:
    if case == "8 rows, then 63 batches of 2048":
        model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))
        batches = [torch.randn(rows, 256) for rows in [8] + [2048] * 63]
    elif case == "200 modules, 320 batches of 4 rows":
        model = nn.Sequential(*(Residual(32) for _ in range(100)))
        batches = list(torch.randn(320, 4, 32))
    else:
        sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8}
        config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=512)
        model, batches = transformers.LlamaModel(config), tokens(512, 64)
    warnings.filterwarnings("ignore", "GPTQ uses only")
    return lambda: nuq.quantize_model(model, QCONFIG, batches, memory_budget=budget, progress=False)


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + 0.1 * self.linear(x).tanh()


def experts() -> Rows:
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 32}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 256}
    for name, more in MIXTURES.items():
        config = transformers.AutoConfig.for_model(name, **sizes, **more, initializer_range=0.05)
        model, unseen, errors = Auto.from_config(config).eval(), torch.cat(tokens(256, 4)), []
        for batches in (None, tokens(256)):
            packed = nuq.quantize_model(model, QCONFIG, batches, skip="lm_head", progress=False)
            with torch.no_grad():
                expected = model(unseen).logits
                errors.append(f"{(packed(unseen).logits - expected).norm() / expected.norm():.1%}")
        floats, total = (
            sum(p.numel() for p in each.model.layers.parameters()) for each in (packed, model)
        )
        yield [name, f"{1 - floats / total:.1%}", *errors]


def budgets() -> Rows:
    for case, budget in {
        "8 rows, then 63 batches of 2048": 32 << 20,
        "200 modules, 320 batches of 4 rows": 16 << 20,
        "A small Llama, 64 batches of 512 tokens": 512 << 20,
    }.items():
        peak = cost(within_budget, case, budget)[1]
        yield [case, budget >> 20, f"{peak / 2**20:.0f}", f"{peak / budget:.2f}"]


def layer() -> Rows:
    seconds, peak = cost(wide_layer)
    yield ["4096 x 14336, 8192 tokens", f"{seconds:.0f}", f"{peak / 2**30:.2f}"]


FOLDER = ["Blocks", "Tokens", "Model, GiB", "Seconds", "Peak, GiB"]
TABLES: dict[str, tuple[list[str], Callable[[], Rows]]] = {
    "experts": (["Tiny model", "Quantized", "Error of the logits: no data", "With data"], experts),
    "budget": (["Batches", "Budget, MiB", "Peak, MiB", "Ratio"], budgets),
    "depth": (FOLDER, lambda: (folder_cost(SMALL, blocks, 0) for blocks in (16, 32))),
    "blocks": (FOLDER, lambda: (folder_cost(SMALL, blocks, 16) for blocks in (2, 4))),
    "layer": (["One layer", "Seconds", "Peak, GiB"], layer),
    "8b": (FOLDER, lambda: iter([folder_cost(LARGE, 1, 16)])),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", action="append", choices=TABLES)
    arguments = parser.parse_args()
    timing.set_up()
    transformers.logging.disable_progress_bar()
    for name in arguments.table or TABLES:
        header, rows = TABLES[name]
        timing.print_table(header, rows())


if __name__ == "__main__":
    main()

"""`nuq quantize` beside llm-compressor's GPTQ, in the formats that vLLM loads."""

import argparse
import copy
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import language
import timing
import torch
from torch import nn
from transformers import AutoTokenizer

import nuq_observers as nuq
from nuq_observers.cli.models import load_saved
from nuq_observers.targets.compressed_tensors import SCHEMES, description_of

# llm-compressor's default, and its search for scales under the importance of each input.
OBSERVERS = {"peer": "memoryless_minmax", "peer_imatrix": "imatrix_mse"}
WAYS = "text", *OBSERVERS
WINDOWS = 32


def our_folder(name: str, arguments: argparse.Namespace) -> Path:
    if not (path := arguments.folder / Path(arguments.model).name / name).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        options = "--out", path, "--format", name, "--text", arguments.calibration, "--quiet"
        command = sys.executable, "-m", "nuq_observers", "quantize", arguments.model, *options
        subprocess.run(command, check=True, stdout=sys.stderr)
    return path


def llm_compressor(model: nn.Module, ours: Path, observer: str, text: Path) -> nn.Module:
    """In the scheme of our folder, and on the very tokens that `nuq quantize` calibrated on."""
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    tokenizer = AutoTokenizer.from_pretrained(ours)
    batches = nuq.hf.text_batches(tokenizer, text.read_text("utf-8"), tokens=10240, window=256)
    del batches[1::5]
    described = description_of(ours)["quantization_config"]
    (group,) = described["config_groups"].values()
    group = {"targets": group["targets"], "weights": group["weights"] | {"observer": observer}}
    tuned = oneshot(
        copy.deepcopy(model),
        processor=tokenizer,
        dataset=torch.utils.data.DataLoader(batches, batch_size=None),
        recipe=GPTQModifier(config_groups={"group_0": group}, ignore=described["ignore"]),
    )
    result = copy.deepcopy(model)
    for name, layer in result.named_modules():
        if isinstance(layer, nn.Linear) and name not in described["ignore"]:
            layer.weight.data.copy_(tuned.get_submodule(name).weight)
            assert len(layer.weight[0, : group["weights"]["group_size"]].unique()) <= 16
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", help=f"WAY:FORMAT, with a way of {', '.join(WAYS)}")
    parser.add_argument("--text", type=Path, required=True, help="UTF-8 text to evaluate on")
    parser.add_argument("--calibration", type=Path, required=True, help="other text")
    parser.add_argument("--model", default=language.MODEL)
    parser.add_argument("--folder", type=Path, default=Path("build/vllm"), help="keeps our folders")
    parser.add_argument("--threads", type=int, default=timing.THREADS)
    arguments = parser.parse_args()
    rows = [row.partition(":")[::2] for row in arguments.rows]
    if any(way not in WAYS or name not in SCHEMES for way, name in rows):
        parser.error("a row is WAY:FORMAT, such as text:w4a16")
    folders = {name: our_folder(name, arguments) for _, name in rows}
    torch.set_num_threads(arguments.threads)
    test = language.read_windows(arguments.text, WINDOWS, arguments.model)
    other, model = language.manual(arguments.model), language.load_model(arguments.model)
    original = language.Remembered(model)

    def measure() -> Iterator[list[str]]:
        for way, name in rows:
            if way in OBSERVERS:
                own = llm_compressor(model, folders[name], OBSERVERS[way], arguments.calibration)
            else:
                own = load_saved(folders[name], model)
            quality, on_manual = (language.quality(original, own, ids) for ids in (test, other))
            figures = f"{quality.kl:.4f}", f"{quality.perplexity:.2f}", f"{on_manual.kl:.4f}"
            yield [f"{way}:{name}", *figures]

    timing.print_table(["", "KL", "Perplexity", "KL on Python's manual"], measure())


if __name__ == "__main__":
    main()

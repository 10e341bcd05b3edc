"""QLoRA: fine-tunes adapters over a 4-bit SmolLM2 with the Trainer, and merges them.

The task is to rewrite dates in the ISO format. Needs the extra `transformers`, and peft:

    python tutorials/qlora.py
"""

import argparse
import datetime
import random
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import nuq_observers as nuq


def examples(count: int) -> list[tuple[str, str]]:
    first = datetime.date(1900, 1, 1).toordinal()
    days = (datetime.date.fromordinal(first + n) for n in random.sample(range(50_000), count))
    return [(f"{day.day} {day:%B %Y} is", f" {day}") for day in days]


def encode(tokenizer: Any, pairs: list[tuple[str, str]]) -> list[dict[str, list[int]]]:
    """Only the answers have labels."""
    rows = []
    for prompt, answer in pairs:
        question, reply = (tokenizer(text)["input_ids"] for text in (prompt, answer))
        rows.append({"input_ids": question + reply, "labels": [-100] * len(question) + reply})
    return rows


@torch.no_grad()
def report(name: str, model: Any, batch: Any) -> None:
    out, labels = model.eval()(**batch.to(model.device)), batch["labels"][:, 1:]
    right = ((out.logits[:, :-1].argmax(-1) == labels) | (labels < 0)).all(1).float().mean()
    print(f"{name:24} loss {out.loss:.3f}, {right:.0%} of the dates right")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--output", type=Path, default=Path("demo-output"))
    arguments = parser.parse_args()
    transformers.set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.eos_token
    collate, pairs = transformers.DataCollatorForSeq2Seq(tokenizer), examples(1064)
    training, test = encode(tokenizer, pairs[64:]), collate(encode(tokenizer, pairs[:64]))

    options = nuq.hf.NuqConfig(bits=4, group_size=64)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, quantization_config=options)
    model = peft.prepare_model_for_kbit_training(model)
    report("4 bits", model, test)

    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    settings = transformers.TrainingArguments(
        str(arguments.output / "trainer"),
        max_steps=arguments.steps,
        learning_rate=1e-3,
        save_strategy="no",
        report_to=[],
        dataloader_pin_memory=False,
        remove_unused_columns=False,
    )
    transformers.Trainer(model, settings, collate, training).train()
    model.save_pretrained(arguments.output / "adapter")
    report("4 bits with adapters", model, test)

    # The sum of a weight and its adapter does not lie on the levels, so a merged model is float.
    nuq.dequantize(model).merge_and_unload().save_pretrained(merged := arguments.output / "merged")
    report("merged", AutoModelForCausalLM.from_pretrained(merged), test)

    # Packing it again rounds it again. Calibrating on the task's own text keeps most of the gain.
    batches = nuq.hf.text_batches(tokenizer, map("".join, pairs[64:]), tokens=2048)
    options = nuq.hf.NuqConfig(bits=4, group_size=64, calibration=batches)
    packed = AutoModelForCausalLM.from_pretrained(merged, quantization_config=options)
    packed.save_pretrained(arguments.output / "packed")
    report("merged, at 4 bits again", packed, test)


if __name__ == "__main__":
    main()

"""A pretrained timm model at 4 bits: diagnosis, PTQ, and QAT with APoTObserver.

Quantizes the model, finds the layers at fault and widens them, fine-tunes the result against the
float model's predictions, and reloads it from disk. After each step it prints the KL divergence
from the float model, on pictures that no step has used. Needs timm, and a folder of a few hundred
pictures like those that the model will see. They need no labels:

    python tutorials/timm_model.py --images photographs

Widening gains the most. A short QAT on few pictures adds little, and too large a learning rate
undoes what PTQ found, so the training keeps only what helps on a part of the pictures.
"""

import argparse
import random
from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path

import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torch.ao.quantization import QConfig, QConfigMapping

import nuq_observers as nuq

Transform = Callable[[Image.Image], Tensor]
BATCH, SUFFIXES = 16, {".bmp", ".jpeg", ".jpg", ".png", ".webp"}


def read(paths: Sequence[Path], transform: Transform) -> Tensor:
    return torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])


def apot(bits: int) -> QConfig:
    """A scale for each channel of a weight, and one for each input."""
    observer = nuq.APoTObserver.with_args(bits=bits)
    return nuq.qconfig(observer.with_args(axis=0), observer)


def divergence(logits: Tensor, target: Tensor) -> Tensor:
    return nn.functional.kl_div(
        logits.log_softmax(1), target.log_softmax(1), reduction="batchmean", log_target=True
    )


@torch.no_grad()
def predict(model: nn.Module, batches: Sequence[Tensor]) -> Tensor:
    return torch.cat([model.eval()(batch) for batch in batches])


def train(
    student: nn.Module,
    teacher: nn.Module,
    next_batch: Callable[[], Tensor],
    validation: Sequence[Tensor],
    steps: int,
    learning_rate: float,
) -> None:
    """Leaves the student as it was when it did best on `validation`, which may be at the start."""
    # Biases and BatchNorm's factors are not rounded, and bear far larger steps than the weights.
    weights = [p for p in student.parameters() if p.ndim > 1]
    others = [p for p in student.parameters() if p.ndim <= 1]
    groups = [{"params": weights}, {"params": others, "lr": 100 * learning_rate}]
    optimizer = torch.optim.Adam(groups, learning_rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    target = predict(teacher, validation)
    least, best = divergence(predict(student, validation), target), deepcopy(student.state_dict())
    for step in range(1, steps + 1):
        # Small batches would spoil BatchNorm's statistics, and the teacher has no dropout.
        for module in student.train().modules():
            if isinstance(module, nn.BatchNorm2d | nn.Dropout):
                module.eval()
        batch = next_batch()
        optimizer.zero_grad()
        divergence(student(batch), predict(teacher, [batch])).backward()
        optimizer.step()
        schedule.step()
        if step % 25 == 0 or step == steps:
            loss = divergence(predict(student, validation), target)
            print(f"  step {step}: KL {loss:.3f} in validation, and at best {least:.3f} before")
            if loss < least:
                least, best = loss, deepcopy(student.state_dict())
    student.load_state_dict(best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=Path, required=True, help="a folder of pictures")
    parser.add_argument("--model", default="mobilenetv3_small_100.lamb_in1k")
    parser.add_argument("--bits", type=int, default=4, choices=range(2, 8))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    parser.add_argument("--output", type=Path, default=Path("demo-output"))
    arguments = parser.parse_args()
    paths = sorted(path for path in arguments.images.rglob("*") if path.suffix.lower() in SUFFIXES)
    if len(paths) < 4 * BATCH:
        parser.error(f"{arguments.images} has {len(paths)} pictures, and {4 * BATCH} are needed")
    arguments.output.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    random.seed(0)
    random.shuffle(paths)

    model = timm.create_model(arguments.model, pretrained=True).eval()
    config = timm.data.resolve_model_data_config(model)
    crop = timm.data.create_transform(**config)
    crops_and_flips = {"is_training": True, "scale": (0.4, 1), "color_jitter": None}
    augment = timm.data.create_transform(**config, **crops_and_flips)
    # Choices need pictures of their own, as GPTQ and QAT look good on those that they have seen.
    count = min(len(paths) // 4, 64)
    training = paths[2 * count :]
    held_out, validation, calibration = (
        read(part, crop).split(BATCH)
        for part in (paths[:count], paths[count : 2 * count], training[:128])
    )
    target = predict(model, held_out)

    def measure(name: str, quantized: nn.Module) -> Tensor:
        logits = predict(quantized, held_out)
        agreement = (logits.argmax(1) == target.argmax(1)).float().mean()
        print(f"{name:10} KL {divergence(logits, target):.3f}, the same class for {agreement:.0%}")
        return logits

    # 1. Quantize every layer alike, and see which ones do the harm.
    mapping = QConfigMapping().set_global(apot(arguments.bits))
    narrow = nuq.quantize_model(model, mapping, calibration)
    measure("PTQ", narrow)
    report = nuq.report(model, narrow, validation, metric="kl")
    print(report)
    nuq.plot.errors(report).figure.savefig(arguments.output / "errors.png")
    inputs = nuq.plot.layers(narrow, validation, only=report.worth_widening, role="activation")
    inputs.savefig(arguments.output / "inputs.png")

    # 2. Give those layers 8 bits. The others are rounded again, as their inputs have changed.
    for name in report.worth_widening:
        mapping.set_module_name(name, apot(8))
    widened = nuq.quantize_model(model, mapping, calibration)
    measure("widened", widened)

    # 3. Train from there. `start` keeps the codes, scales and levels that PTQ found.
    prepared = nuq.prepare_qat(model, mapping, start=widened)
    train(
        prepared,
        model,
        lambda: read(random.sample(training, BATCH), augment),
        validation,
        arguments.steps,
        arguments.learning_rate,
    )
    trained = measure("QAT", prepared)

    # 4. The file holds all that the model needs, so it loads into one without pretrained weights.
    path = arguments.output / "model.safetensors"
    nuq.save(nuq.convert(prepared), path)
    reloaded = nuq.load(timm.create_model(arguments.model), path)
    if not torch.equal(measure("reloaded", reloaded), trained):
        raise SystemExit("The reloaded model differs from the trained one.")
    size = path.stat().st_size / 2**20
    print(f"Wrote {path} ({size:.2f} MiB), and errors.png and inputs.png beside it.")


if __name__ == "__main__":
    main()

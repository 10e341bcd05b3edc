"""ResNet-18 at W4A4 by post-training quantization, beside stock torch.ao."""

import argparse
import copy
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import timing
import torch
import torch.ao.quantization as ao
from huggingface_hub import hf_hub_download
from networks import resnet18
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn

import nuq_observers as nuq

SIZE, FLOAT_LAYERS = 224, ["conv1", "fc"]
MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def pretrained() -> nn.Module:
    model = resnet18().eval()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model


def crop(picture: np.ndarray, share: float, down: float, across: float) -> Tensor:
    side = int(min(picture.shape[:2]) * share)
    top, left = (
        int((size - side) * at) for size, at in zip(picture.shape, (down, across), strict=False)
    )
    square = Image.fromarray(picture[top : top + side, left : left + side]).convert("RGB")
    pixels = torch.tensor(np.array(square.resize((SIZE, SIZE), Image.Resampling.BICUBIC)))
    return (pixels.permute(2, 0, 1) / 255 - MEAN) / DEVIATION


def bundled_crops(counts: tuple[int, int]) -> list[Tensor]:
    """Random crops, from different photographs for calibration and for evaluation."""
    from skimage import data
    from sklearn.datasets import load_sample_image

    photographs = (
        [data.astronaut(), data.coffee(), data.camera(), load_sample_image("china.jpg")],
        [
            data.chelsea(),
            data.rocket(),
            data.stereo_motorcycle()[0],
            load_sample_image("flower.jpg"),
        ],
    )
    random = np.random.default_rng(0)
    return [
        torch.stack(
            [
                crop(own[i % len(own)], random.uniform(0.4, 1), *random.random(2))
                for i in range(count)
            ]
        )
        for own, count in zip(photographs, counts, strict=True)
    ]


def folder_crops(folder: Path, counts: tuple[int, int]) -> list[Tensor]:
    paths = sorted(p for p in folder.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if len(paths) < sum(counts):
        raise SystemExit(
            f"{folder} has {len(paths)} JPEG or PNG files, and {sum(counts)} are needed"
        )
    chosen = (paths[i] for i in torch.randperm(len(paths))[: sum(counts)])
    crops = [crop(np.array(Image.open(path).convert("RGB")), 0.95, 0.5, 0.5) for path in chosen]
    return list(torch.stack(crops).split(counts))


def stock(model: nn.Module, batches: list[Tensor]) -> nn.Module:
    """torch.ao's default observers at 4 bits, on the same tensors as ours."""
    model, quantizers = copy.deepcopy(model), []
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Conv2d) and name not in FLOAT_LAYERS:
            options = {"dtype": torch.qint8, "qscheme": torch.per_channel_symmetric}
            layer.weight.data = ao.FakeQuantize(ao.PerChannelMinMaxObserver, -8, 7, **options)(
                layer.weight
            )
            quantizers.append(quantizer := ao.FakeQuantize(ao.HistogramObserver, 0, 15))
            layer.register_forward_pre_hook(lambda _, args, quantizer=quantizer: quantizer(*args))
            quantizer.disable_fake_quant()
    for batch in batches:
        model(batch)
    for quantizer in quantizers:
        quantizer.enable_fake_quant()
        quantizer.disable_observer()
    return model


def distilled(
    model: nn.Module, batches: list[Tensor], steps: int
) -> Iterator[tuple[str, nn.Module]]:
    fitted = nuq.OptimalObserver.with_args
    for weight, activation in ((3, 3), (2, 4)):
        qconfig = nuq.qconfig(fitted(bits=weight, axis=0), fitted(bits=activation))
        result = nuq.quantize_model(model, qconfig, batches, skip=FLOAT_LAYERS, progress=False)
        yield (name := f"W{weight}A{activation}"), result
        result = nuq.distill(result, model, batches, steps=steps, loss="kl", progress=False)
        yield f"{name}, distilled", result


def closeness(candidate: nn.Module, model: nn.Module, images: Tensor) -> tuple[str, str]:
    """The KL divergence, and the top-1 agreement."""
    actual, expected = (
        torch.cat([each(batch) for batch in images.split(8)]).log_softmax(1)
        for each in (candidate, model)
    )
    kl = nn.functional.kl_div(actual, expected, reduction="batchmean", log_target=True)
    return f"{kl:.3f}", f"{(actual.argmax(1) == expected.argmax(1)).float().mean():.1%}"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, help="a folder of pictures, in place of the crops")
    parser.add_argument(
        "--counts", type=int, nargs=2, default=(64, 128), help="to calibrate and to evaluate on"
    )
    parser.add_argument("--distill", type=int, metavar="STEPS", help="at W3A3 and W2A4 instead")
    arguments = parser.parse_args()
    timing.set_up()
    counts, model = (
        tuple(arguments.counts),
        nuq.fold_batch_norm(pretrained(), torch.ones(1, 3, SIZE, SIZE)),
    )
    seen, unseen = (
        folder_crops(arguments.images, counts) if arguments.images else bundled_crops(counts)
    )
    batches = list(seen.split(8))

    def row(name: str, candidate: nn.Module) -> list[str]:
        return [name, *closeness(candidate, model, unseen)]

    if arguments.distill:
        rows = (row(*each) for each in distilled(model, batches, arguments.distill))
        return timing.print_table(["ResNet-18", "KL", "Top-1 agreement"], rows)
    fixed, fitted = nuq.FixedLevelsObserver.with_args, nuq.OptimalObserver.with_args
    families = {
        "Uniform": nuq.qconfig(
            fixed(levels=torch.arange(-7, 9), axis=0), fixed(levels=torch.arange(16), offset=False)
        ),
        "Fitted": nuq.qconfig(fitted(bits=4, axis=0), fitted(bits=4)),
    }
    rows = [row("Stock torch.ao", stock(model, batches))]
    for family, qconfig in families.items():
        for feedback in (False, True):
            options = {"skip": FLOAT_LAYERS, "error_feedback": feedback, "progress": False}
            quantized = nuq.quantize_model(model, qconfig, batches, **options)
            rows.append(row(f"{family} levels{', error feedback' * feedback}", quantized))
    return timing.print_table(["ResNet-18, W4A4", "KL", "Top-1 agreement"], rows)


if __name__ == "__main__":
    main()

"""Post-training quantization of timm's models, beside Brevitas. Each argument is a row."""

import argparse
import random
import time
from collections.abc import Iterator

import collages
import timing
import timm_models
import torch
from PIL import Image
from torch import Tensor, nn
from torch.ao.quantization import QConfigMapping

import nuq_observers as nuq

BATCH = 8


def qconfig(levels: str, weight_bits: int, activation_bits: int) -> object:
    def observer(bits: int, **options: object) -> object:
        if levels == "uniform":  # All the integers, as int4 has them.
            low = -(2 ** (bits - 1)) if options else 0
            offset = {} if options else {"offset": True}
            table = torch.arange(low, low + 2**bits)
            return nuq.FixedLevelsObserver.with_args(levels=table, **options, **offset)
        family = {"fitted": nuq.OptimalObserver, "apot": nuq.APoTObserver}[levels]
        return family.with_args(bits=bits, **options)

    return nuq.qconfig(observer(weight_bits, axis=0), observer(activation_bits))


def mapping(model: nn.Module, levels: str, *widths: int) -> QConfigMapping:
    """APoT's 8-bit table is too coarse at its ends, so the outer layers are then uniform."""
    layers = [name for name, m in model.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    outer = qconfig("fitted" if levels == "fitted" else "uniform", 8, 8)
    result = QConfigMapping().set_global(qconfig(levels, *widths))
    return result.set_module_name(layers[0], outer).set_module_name(layers[-1], outer)


def quantized(model: nn.Module, row: str, batches: list[Tensor], steps: int) -> nn.Module:
    levels, weight_bits, activation_bits, *best = row.split(":")
    widths = int(weight_bits), int(activation_bits)
    if levels == "brevitas":
        import brevitas_ptq

        return brevitas_ptq.quantized(model, batches, *widths, steps if best else 0)
    recipe = best[0] if best else None
    rules = mapping(model, levels, *widths)
    return nuq.quantize_model(model, rules, batches, recipe=recipe, progress=False)


def photographs(count: int) -> Tensor:
    """Crops of those that come with scikit-image and scikit-learn."""
    from skimage import data
    from sklearn.datasets import load_sample_images

    arrays = [data.astronaut(), data.coffee(), data.camera(), data.chelsea(), data.rocket()]
    arrays += [data.stereo_motorcycle()[0], *load_sample_images().images]
    pictures, rng = list(map(Image.fromarray, arrays)), random.Random(0)
    squares = (collages.random_square(pictures[i % len(pictures)], rng) for i in range(count))
    return torch.stack(list(map(collages.as_input, squares)))


@torch.no_grad()
def predictions(model: nn.Module, pictures: Tensor) -> Tensor:
    return torch.cat([model(batch) for batch in pictures.split(BATCH)]).log_softmax(1)


def closeness(actual: Tensor, expected: Tensor) -> tuple[str, str]:
    """The KL divergence, and the top-1 agreement."""
    kl = nn.functional.kl_div(actual, expected, reduction="batchmean", log_target=True)
    return f"{kl:.3f}", f"{(actual.argmax(1) == expected.argmax(1)).float().mean():.1%}"


def rows(model: nn.Module, arguments: argparse.Namespace) -> Iterator[list[object]]:
    seen, unseen = collages.collages()
    sets = unseen, photographs(64)
    expected = [predictions(model, pictures) for pictures in sets]
    for row in arguments.rows:
        start = time.process_time()
        candidate = quantized(model, row, list(seen.split(BATCH)), arguments.steps)
        seconds, actual = time.process_time() - start, [predictions(candidate, x) for x in sets]
        on_collages, (on_photographs, _) = map(closeness, actual, expected)
        yield [row, *on_collages, on_photographs, f"{seconds:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    form = "fitted, apot, uniform or brevitas, the bits of weights and activations, and maybe best"
    parser.add_argument("rows", nargs="+", help=f"such as fitted:4:4:best: {form}")
    parser.add_argument("--model", default=timm_models.MOBILENET)
    parser.add_argument("--steps", type=int, default=300, help="of Brevitas' learned rounding")
    parser.add_argument("--threads", type=int, default=timing.THREADS)
    arguments = parser.parse_args()
    timing.set_up(threads=arguments.threads)
    header = [arguments.model, "KL", "Top-1 agreement", "KL on photographs", "CPU seconds"]
    timing.print_table(header, rows(timm_models.pretrained(arguments.model), arguments))


if __name__ == "__main__":
    main()

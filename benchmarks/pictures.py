"""Draws the manual's pictures from the weights and activations of SmolLM2 and MobileNetV3."""

import argparse
import copy
from pathlib import Path
from pydoc_data.topics import topics

import collages
import language
import matplotlib.pyplot as plt
import sensitivity
import timm_models
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import nuq_observers as nuq

BLOCK = 10
COLUMN = 3.3  # Inches.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("demo-output"))
    output = parser.parse_args().output
    output.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)

    def save(name: str, drawn: Axes | Figure, dpi: int = 100) -> None:
        drawn.figure.savefig(output / f"{name}.png", dpi=dpi)

    model, seen = language.load_model().model, []
    model.layers = model.layers[: BLOCK + 1]
    batches = language.batches(language.windows("\n".join(topics.values()), 4))
    layer = model.layers[BLOCK].mlp.down_proj
    with torch.no_grad(), layer.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        model(**batches[0])
    x = seen[0].flatten(0, 1)

    (observer := language.fitted(4)())(layer.weight)
    (ax := nuq.plot.levels(observer)).set_title(f"4-bit levels for layers.{BLOCK}.mlp.down_proj")
    save("levels", ax)

    axes = plt.subplots(1, 2, figsize=(2 * COLUMN, 2.4), layout="constrained")[1]
    nuq.plot.levels(nuq.quantize(layer.weight, nuq.levels.nf4(), group_size=64), ax=axes[0])
    nuq.plot.levels(nuq.quantize(layer.weight, nuq.levels.uniform(4, zero=True)), ax=axes[1])
    save("usage", axes[0], 110)

    methods = {
        "Uniform": nuq.FixedLevelsObserver.with_args(levels=nuq.levels.uniform(4, zero=True)),
        "APoT": nuq.APoTObserver,
        "Exponential": nuq.ExponentialObserver,
        "Quantile": nuq.QuantileObserver,
        "Optimal": nuq.OptimalObserver,
    }
    methods = {name: method.with_args(offset=False) for name, method in methods.items()}
    save("compare", nuq.plot.compare(x, methods))

    learning = nuq.FakeQuantize.with_args(bits=3, axis=0, learn_scale=True, learn_levels=True)
    prepared, snapshots = nuq.prepare_qat(copy.deepcopy(layer), nuq.qconfig(learning)), []
    optimizer = torch.optim.Adam(prepared.weight_fake_quant.parameters(), 3e-3)
    for _ in range(200):
        batch = x[torch.randint(len(x), (64,))]
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(prepared(batch), layer(batch).detach()).backward()
        optimizer.step()
        snapshots.append(prepared.weight_fake_quant.calculate_levels())
    save("history", nuq.plot.history(snapshots))

    model.layers = model.layers[:3]
    quantized = nuq.quantize_model(
        model, nuq.qconfig(language.fitted(4)), batches[:1], progress=False
    )
    save("layers", nuq.plot.layers(quantized, only=["*.q_proj", "*.mlp"]), 110)

    model = timm_models.pretrained(timm_models.MOBILENET)
    seen, unseen = (part.split(sensitivity.BATCH) for part in collages.collages(128, 64))
    layers = sensitivity.layers_of(model)
    mapping = sensitivity.mapping(layers, (layers[0], layers[-1]))
    quantized = nuq.quantize_model(model, mapping, seen, progress=False)
    save("errors", nuq.plot.errors(report := nuq.report(model, quantized, unseen, metric="kl")))
    worst = sorted(report, key=lambda record: record["sensitivity"])[-4:]
    only = [record["layer"] for record in worst]
    save("inputs", nuq.plot.layers(quantized, unseen, only=only, role="activation", columns=2), 110)


if __name__ == "__main__":
    main()

"""At the width of a paper's column, nothing collides. This measures only what was drawn."""

import functools
import io
import pickle
from unittest import mock

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from helpers import seeded
from matplotlib.legend import Legend
from matplotlib.text import Text
from matplotlib.transforms import Bbox
from torch import nn

import nuq_observers as nuq

COLUMN = 3.3, 2.4
LONG = "vision_tower_encoder_transformer_blocks_attention_output_projection_dense"
KINDS = "self_attn.q_proj", "self_attn.k_proj", "encoder_attn.q_proj", "mlp.down_proj"
NORMAL = torch.randn(4000, generator=seeded())
SMALLEST = 5.5  # Points.


def drawn_texts(figure, draw):
    """Each text that the last pass of `draw` drew, with its box."""
    boxes, original = {}, Text.draw

    def record(text, renderer):
        original(text, renderer)
        if text.get_visible() and text.get_text().strip():
            boxes[text] = text.get_window_extent(renderer).frozen()

    passes = []

    def end_pass(_):
        passes.append(dict(boxes))
        boxes.clear()

    listener = figure.canvas.mpl_connect("draw_event", end_pass)
    with mock.patch.object(Text, "draw", record):
        draw()
    figure.canvas.mpl_disconnect(listener)
    return passes[-1]


def overlap(a, b):
    shared = Bbox.intersection(a, b)
    return shared is not None and min(shared.size) > 0.5


def collisions(figure, draw=None):
    """The data is all inside the axes, so nothing may reach into any of those."""
    boxes = drawn_texts(figure, draw or figure.canvas.draw)
    found = [f"too small: {t.get_text()!r}" for t in boxes if t.get_fontsize() < SMALLEST]
    legends = [legend for legend in figure.findobj(Legend) if legend.get_visible()]
    in_legends = {text for legend in legends for text in legend.findobj(Text)}
    items = [(repr(t.get_text()), box) for t, box in boxes.items() if t not in in_legends]
    items += [("legend", legend.get_window_extent()) for legend in legends]
    for name, box in items:
        if (np.r_[figure.bbox.min - box.min, box.max - figure.bbox.max] > 0.5).any():
            found.append(f"clipped: {name}")
    items += [("data", ax.bbox) for ax in figure.axes]
    corners = np.array([box.extents for _, box in items])
    near = (corners[:, None, :2] < corners[None, :, 2:]).all(-1)
    for i, j in np.argwhere(np.triu(near & near.T, 1)):
        if overlap(items[i][1], items[j][1]):
            found.append(f"{items[i][0]} on {items[j][0]}")
    return found


def observed(x, **options):
    (observer := nuq.QuantileObserver(**options))(x)
    return observer


def of_a_long_name():
    config = nuq.qconfig(None, nuq.QuantileObserver)
    layer = nuq.prepare(nn.ModuleDict({LONG: nn.Linear(4, 4)}), config)[LONG]
    layer(NORMAL.view(-1, 4))
    return layer.activation_post_process


def layer_names(count):
    return [f"model.decoder.layers.{i // 4}.{KINDS[i % 4]}" for i in range(count)]


def report(names):
    sizes = NORMAL.abs().tolist()
    return [
        {"layer": name, "weight_error": 0.1, "output_error": size / 10}
        for name, size in zip(names, sizes, strict=False)
    ]


def sensitivities(names):
    keys = "sensitivity", "weight_sensitivity", "input_sensitivity"
    return [row | dict.fromkeys(keys, row["output_error"] ** 3) for row in report(names)]


def methods(*names):
    return dict.fromkeys(names, nuq.QuantileObserver)


plot = nuq.plot
HARD = {
    "long name": lambda ax: plot.levels(of_a_long_name(), ax=ax),
    "heavy tails, 256 levels": lambda ax: plot.levels(observed(NORMAL**5, bits=8), ax=ax),
    "constant": lambda ax: plot.levels(observed(torch.full((9,), 3.0)), ax=ax),
    "far from zero": lambda ax: plot.levels(observed(NORMAL / 100 + 500), ax=ax),
    "many tables": lambda ax: plot.levels(
        observed(nn.Parameter(NORMAL.view(125, 32)), bits=2, per_channel_levels=True), ax=ax
    ),
    "unused codes": lambda ax: plot.levels(nuq.quantize(NORMAL**3, nuq.levels.uniform(8)), ax=ax),
    "tiny mapping": lambda ax: plot.mapping(observed(NORMAL * 1e-7), ax=ax),
    "heavy mapping": lambda ax: plot.mapping(observed(NORMAL**5), ax=ax),
    "long method": lambda ax: plot.compare(NORMAL**5, methods("short", LONG), ax=ax),
    "many methods": lambda ax: plot.compare(NORMAL, methods(*"abcdefghijklmnopqrst"), ax=ax),
    "40 layers": lambda ax: plot.errors(report([*layer_names(39), LONG]), ax=ax),
    "sensitivities": lambda ax: plot.errors(sensitivities(layer_names(50)), ax=ax),
    "long run": lambda ax: plot.history([nuq.levels.nf4() * 1e-5] * 3, [0, 9, 10**6], ax=ax),
}
SETTINGS = [(layout, size) for size in (10, 8) for layout in ("none", "constrained", "resized")]


def at_a_columns_width(draw, layout):
    if layout != "resized":
        return draw(plt.subplots(figsize=COLUMN, layout=layout)[1]).figure
    figure = draw(None).figure
    assert not collisions(figure)
    figure.set_size_inches(COLUMN)
    return figure


# Each case meets three of the six settings, with every layout and both sizes of type among them.
@pytest.mark.parametrize(
    ("case", "layout", "size"),
    [(case, *setting) for i, case in enumerate(HARD) for setting in SETTINGS[i % 2 :: 2]],
)
def test_nothing_collides(case, layout, size):
    with plt.rc_context({"font.size": size}):
        figure = at_a_columns_width(HARD[case], layout)
        assert not collisions(figure)
        ax = figure.axes[0]
        # Nor has it been cleared up by leaving things out.
        assert ax.bbox.width > 1.1 * figure.dpi and ax.bbox.height > 1.1 * figure.dpi
        assert ax.get_title() and ax.get_xlabel() and len(ax.get_xticks()) > 1


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda ax: ax.set_title(LONG), f"clipped: '{LONG}'"),
        (lambda ax: ax.legend(["line"], loc="center"), "legend on data"),
        (lambda ax: ax.legend(["line"], loc=(0.3, 1.03)), "'title' on legend"),
        (lambda ax: ax.set_xticks([0.5, 0.51], ["left", "right"]), "'left' on 'right'"),
        (lambda ax: ax.set_title("title", y=0.5), "'title' on data"),
        (lambda ax: ax.set_title("title", fontsize=4), "too small: 'title'"),
    ],
)
def test_each_kind_of_collision_is_found(spoil, expected):
    ax = plt.figure(figsize=COLUMN).add_axes((0.2, 0.2, 0.6, 0.55), title="title", yticks=[])
    ax.plot([0, 1])
    spoil(ax)
    assert collisions(ax.figure) == [expected]


def test_the_worst_layers_keep_their_names_and_can_be_told_apart():
    rows = report(names := layer_names(40))
    ax = plot.errors(rows)
    for size, is_whole in ((COLUMN, False), ((7, 9), True)):
        ax.figure.set_size_inches(size)
        ax.figure.canvas.draw()
        texts = [text.get_text() for text in ax.get_yticklabels()]
        shown = dict(zip(ax.get_yticks().astype(int), texts, strict=True))
        assert (texts == names) == is_whole and len(set(texts)) == len(texts) > 8
        assert max(range(40), key=lambda i: rows[i]["output_error"]) in shown
        assert all(
            str(i // 4) in text and text.endswith(names[i][-6:]) for i, text in shown.items()
        )
        assert len(ax.lines[1].get_xdata()) == 40


def test_names_that_differ_in_their_middles_can_be_told_apart():
    names = [f"vision_transformer_block_{i}_attention_projection" for i in range(8, 12)]
    ax = plot.errors(report(names), ax=plt.subplots(figsize=COLUMN)[1])
    assert not collisions(ax.figure)
    assert all(f"_{i}_" in text.get_text() for i, text in enumerate(ax.get_yticklabels(), 8))


def test_the_users_own_changes_stay():
    ax = plot.errors(report(layer_names(2)), ax=plt.subplots(figsize=COLUMN)[1])
    ax.figure.canvas.draw()
    ax.set_title(title := "Relative error of each layer after rounding to four bits")
    ax.set_yticks([0, 1], ["Q", "K"])
    assert not collisions(ax.figure) and ax.get_title().split() == title.split()
    ax = pickle.loads(pickle.dumps(ax))
    ax.figure.set_size_inches(9, 9)
    ax.figure.canvas.draw()
    assert ax.get_title() == title and [t.get_text() for t in ax.get_yticklabels()] == ["Q", "K"]


@pytest.mark.parametrize("layout", ["constrained", "tight"])
def test_plots_side_by_side_in_a_file(layout):
    figure, axes = plt.subplots(1, 2, figsize=(6.6, 2.4), layout=layout)
    for ax, case in zip(axes, ("40 layers", "long name"), strict=True):
        HARD[case](ax)
    assert not collisions(figure, functools.partial(figure.savefig, io.BytesIO()))


def model_of(names):
    model = nn.Module()
    for name in names:
        owner = model
        for key in name.split(".")[:-1]:
            owner.add_module(key, getattr(owner, key, nn.Module()))
            owner = getattr(owner, key)
        owner.add_module(name.rpartition(".")[2], nn.Linear(8, 8))
    return model


@pytest.mark.parametrize(("width", "count"), [(COLUMN[0], 40), (7, 8)])
def test_a_grid_of_long_names(width, count):
    names = [*layer_names(count - 1), LONG]
    config, skip = nuq.qconfig(nuq.QuantileObserver), [LONG + "_a", LONG + "_b"]
    model = nuq.quantize_model(model_of(names + skip), config, skip=skip, progress=False)
    figure = plot.layers(model, width=width)
    figure.suptitle("A heading")
    assert not collisions(figure)
    assert len({ax.get_title() for ax in figure.axes}) == count


def test_a_grid_of_hard_activations():
    inputs = NORMAL**5, NORMAL * 1e-7, NORMAL / 100 + 500, NORMAL.relu(), torch.ones(8)
    config = nuq.qconfig(nuq.QuantileObserver.with_args(bits=8, axis=0), nuq.QuantileObserver)
    model = nuq.prepare(nn.ModuleList(nn.Linear(8, 8) for _ in inputs), config)
    for layer, x in zip(model, inputs, strict=True):
        layer(x.view(-1, 8))
    figure = plot.layers(model, width=COLUMN[0])
    figure.axes[0].set_title("renamed")
    assert not collisions(figure) and figure.axes[0].get_title() == "renamed"
    assert all(len(ax.get_xticks()) > 1 and ax.xaxis.get_visible() for ax in figure.axes)

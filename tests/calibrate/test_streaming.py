"""Where the weights and the waiting tensors are never changes the result."""

import pytest
import tiny
import torch
from helpers import assert_same_bits, optimal
from torch import nn

import nuq_observers as nuq
from nuq_observers.model.shelf import Shelf
from nuq_observers.model.workspace import Workspace, blocks
from nuq_observers.nn import offload

QCONFIG = nuq.qconfig(optimal(bits=3, group_size=32))


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_the_best_recipe_from_the_disk_and_with_no_room(architecture, tmp_path, monkeypatch):
    source = tiny.saved(tmp_path / "float", architecture, num_hidden_layers=1, num_local_experts=2)
    options = {"skip": "lm_head", "recipe": "best", "progress": False}
    batches = [{"input_ids": tiny.tokens(2, 32, seed)} for seed in range(2)]
    expected = nuq.quantize_model(tiny.Auto.from_pretrained(source), QCONFIG, batches, **options)
    put = Shelf.put
    monkeypatch.setattr(Shelf, "put", lambda shelf, t: setattr(shelf, "room", 0) or put(shelf, t))
    nuq.hf.quantize_to_folder(source, tmp_path / "packed", QCONFIG, batches, **options)
    actual = tiny.Auto.from_pretrained(tmp_path / "packed")
    assert "output-aware" in actual.model.layers[0].self_attn.q_proj.weight_packed.history.method
    assert_same_bits(tiny.logits(actual), tiny.logits(expected))
    assert not list(tmp_path.glob("packed/.*"))


def test_a_backward_pass_holds_no_loaded_weight(monkeypatch):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3)))
    x, fetch, loaded = torch.randn(4, 8, requires_grad=True), offload.Weights.fetch, []

    def copying(*arguments):
        tensor = fetch(*arguments).clone()
        loaded.append(torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage()))
        return tensor

    monkeypatch.setattr(offload.Weights, "fetch", copying)
    space = Workspace(model, torch.device("cpu"))
    with space.shelving(Shelf(0)), space.loading(space.model):
        output = space.model(x)
    assert len(loaded) == 6 and all(storage.expired() for storage in loaded)
    actual, expected = (torch.autograd.grad(y.sum(), x)[0] for y in (output, model(x)))
    assert_same_bits(actual, expected)


def test_a_saved_tensor_that_changes_is_noticed():
    with Workspace(nn.Identity()).shelving(Shelf(2**20)):
        y = torch.ones(3, requires_grad=True).exp()
    with pytest.raises(RuntimeError, match="changed in place"):
        y.add_(1).sum().backward()


def test_a_shelf_keeps_values_and_strides_and_gets_its_room_back(tmp_path):
    shelf, x = Shelf(100, tmp_path), torch.randn(2, 3, 4).permute(2, 0, 1)
    first, second = shelf.put(x), shelf.put(x)
    assert first.data_ptr() == x.data_ptr() != second.data_ptr() and shelf.room == 4
    assert second.equal(x) and second.stride() == x.stride() and not list(tmp_path.iterdir())
    del first
    assert shelf.room == 100
    with pytest.raises(OSError, match="exceeds the memory into .*missing"):
        Shelf(0, tmp_path / "missing").put(x)


class Block(nn.Module):
    def __init__(self, **children):
        super().__init__()
        for name, child in (children or {"linear": nn.Linear(2, 2)}).items():
            self.add_module(name, child)

    def forward(self, x):
        return x


def stack():
    return nn.ModuleList([Block(), Block()])


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        (lambda: nn.ModuleDict({"a": Block(), "b": Block()}), "a b"),
        (lambda: nn.ModuleList([nn.ModuleDict({"a": Block(), "b": nn.Linear(2, 2)})]), "0.a 0.b"),
        (lambda: nn.ModuleDict({"h": stack(), **{k: nn.Embedding(2, 2) for k in "ab"}}), "h.0 h.1"),
        (lambda: nn.Sequential(nn.Linear(2, 2), Block(h=stack())), "0 1.h.0 1.h.1"),
        (lambda: nn.ModuleList([Block(h=stack()), Block(h=stack())]), "0 1"),
        (lambda: nn.ModuleList([nn.ParameterList([torch.ones(2)]), Block()]), "1"),
    ],
)
def test_blocks_are_found_in_any_container(layers, expected):
    assert list(blocks(Block(layers=layers()))) == [f"layers.{name}" for name in expected.split()]

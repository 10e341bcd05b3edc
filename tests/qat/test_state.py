"""The shapes and the size of a quantizer's state."""

import copy
import pickle

import pytest
import torch
import torch.ao.quantization as ao
from helpers import GRANULARITIES, apply_levels, mlp, optimal, relative_error, train
from torch import nn

import nuq_observers as nuq


def shapes(module):
    return {key: (tensor.shape, tensor.dtype) for key, tensor in module.state_dict().items()}


@pytest.mark.parametrize("flow", ["ours", "torch's", "ptq"])
@pytest.mark.parametrize("grid", [*GRANULARITIES, {"per_channel_levels": True, "axis": 0}], ids=str)
@pytest.mark.parametrize("learn", [False, True])
def test_the_state_keeps_its_shapes_and_the_buffers_their_memory(flow, grid, learn):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1))
    make = nuq.FakeQuantize.with_args(learn_levels=learn)
    by_channel = {"axis": 1} if "axis" in grid else {}
    qconfig = nuq.qconfig(
        make.with_args(learn_scale=learn, **grid), make.with_args(**grid | by_channel)
    )
    if flow == "torch's":
        model.qconfig = qconfig
        model = ao.prepare_qat(model)
    else:
        model = (nuq.prepare if flow == "ptq" else nuq.prepare_qat)(model, qconfig)
    before, addresses = shapes(model), [buffer.data_ptr() for buffer in model.buffers()]
    for batch in torch.randn(6, 2, 3, 6, 6):
        assert shapes(train(model, [batch])) == before
    assert addresses == [buffer.data_ptr() for buffer in model.buffers()]
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


def test_a_table_for_each_channel_keeps_a_bounded_state():
    observer, batches = (
        nuq.OptimalObserver(axis=1, per_channel_levels=True),
        torch.randn(40, 512, 16),
    )
    for batch in batches:
        observer(batch)
    assert sum(tensor.nbytes for tensor in observer.state_dict().values()) < 16 * 2**14 + 2**18
    # Lloyd and Max give 0.0095.
    assert (
        relative_error(apply_levels(observer, batches.flatten(0, 1)), batches.flatten(0, 1))
        < 0.0099
    )


def test_a_histogram_too_wide_to_store_loses_only_its_smallest_values():
    observer, loaded = nuq.OptimalObserver(), nuq.OptimalObserver()
    observer(torch.logspace(-30, 0, 100_000) * torch.randn(100_000).sign())
    loaded.load_state_dict(observer.state_dict())
    torch.testing.assert_close(loaded.calculate_levels(), observer.calculate_levels())


def test_the_state_survives_the_meta_device_and_casts_through_data():
    model, x = nuq.prepare_qat(mlp(), nuq.qconfig(optimal(axis=0), optimal())), torch.randn(64, 16)
    state = {key: t.clone() for key, t in train(model, [x] * 3).eval().state_dict().items()}
    expected = model(x)
    model.to("meta").to_empty(device="cpu").load_state_dict(state)
    assert model(x).equal(expected)
    for buffer in model.buffers():
        buffer.data = buffer.bfloat16() if buffer.is_floating_point() else buffer
    assert relative_error(model(x), expected) < 0.02


@pytest.mark.parametrize(
    ("key", "damage", "message"),
    [
        ("levels", lambda t: t.flip(0), "sorted"),
        ("levels", lambda t: t[:5], "disagree in size"),
        ("sample", lambda t: t[:, :3], "sample has the shape"),
        ("counts", lambda t: t - 9, "counts are"),
        ("header", lambda t: t.where(t != ord("2"), ord("9")), "upgrade nuq_observers"),
    ],
)
def test_damaged_state_is_refused_and_changes_nothing(key, damage, message):
    module = nuq.FakeQuantize(refit_every=5)
    module(torch.randn(100)), module(torch.randn(100))
    state = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    key = f"activation_post_process.{key}"
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict(state | {key: damage(state[key])})
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)


def pickled(module):
    return pickle.loads(pickle.dumps(module))


@pytest.mark.parametrize("role", ["weight", "activation"])
def test_a_pickle_takes_note_of_a_fit_that_was_copied_into_the_buffers(role):
    live, follower = (nuq.FakeQuantize(axis=0, role=role) for _ in range(2))
    live(x := torch.randn(8, 64))
    follower.eval()(x * 5)
    if role == "activation":  # It then has statistics that wait for a fit.
        follower.activation_post_process(x * 3)
    torch._foreach_copy_(list(follower.buffers()), list(live.buffers()))
    torch.testing.assert_close(
        pickled(follower).calculate_levels(), follower.calculate_levels(), rtol=0, atol=0
    )


def test_buffers_stay_shared_through_a_pickle():
    (module := nuq.FakeQuantize())(torch.randn(100))
    twin, buffers = pickled((module, list(module.buffers())))
    assert all(a is b for a, b in zip(twin.buffers(), buffers, strict=True))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_made_under_inference_mode_trains_on(duplicate):
    module, batches = nuq.FakeQuantize(), torch.randn(10, 100)
    for batch in batches[:4]:
        module(batch)
    with torch.inference_mode():
        twin = duplicate(module)
    assert all(twin(batch).equal(module(batch)) for batch in batches[4:])

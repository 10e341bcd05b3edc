"""What test_hard_inputs.py does not ask of every rounding."""

import math
import random
import struct

import pytest
import torch
from helpers import DTYPES, assert_same_bits, relative_error, seeded

from nuq_observers import compress

each_method = pytest.mark.parametrize("name", compress.METHODS)


def round_trip(name, x):
    data = compress.create(name).compress(x, seeded()).to_tensor()
    unaligned = torch.cat([data[:1], data])[1:]
    return compress.create(name).decompress(compress.Message.from_tensor(unaligned))


@each_method
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_values_that_are_not_finite_stay_and_harm_no_other(name, dtype):
    x, places = (torch.rand(2000) + 100).to(dtype), torch.tensor([0, 7, 1500, 1999])
    x[places] = torch.tensor([math.inf, math.nan, -math.inf, torch.finfo(dtype).min], dtype=dtype)
    result, others = round_trip(name, x), x > 0
    others[0] = False
    assert_same_bits(result[places], x[places])
    assert_same_bits(result[others], round_trip(name, x[others]))
    assert round_trip(name, torch.full_like(x, math.nan)).isnan().all()


@each_method
def test_the_whole_range_of_a_dtype(name):
    huge = torch.randn(300).sign() * 2e38
    assert round_trip(name, huge).equal(huge)
    x = torch.randn(3000)
    error = relative_error(round_trip(name, x), x)
    for scaled in (x.double() * 1e-200, x.double() * 1e200):
        assert relative_error(round_trip(name, scaled), scaled) == pytest.approx(error, rel=0.02)


@pytest.mark.parametrize("name", ["alq", "amq_nb", "optimal"])
def test_fits_ignore_magnitude_and_what_is_not_finite(name):
    def fit(*tensors):
        compressor = compress.create(name, bits=3)
        for tensor in tensors:
            compressor.observe(tensor)
        compressor.refit()
        return compressor

    expected = fit(x := torch.randn(8192)).expected_variance()
    for scaled in (x * 1e-30, x * 1e30, x.double() * 1e130):
        assert fit(scaled).expected_variance() == pytest.approx(expected, rel=1e-3)
    assert fit(x.double() * 1e300).expected_variance(x) < 1.02 * fit(x).expected_variance(x)
    with pytest.warns(UserWarning, match="leaves 2 NaN") as caught:
        spoilt = fit(*[torch.tensor([math.inf, math.nan])] * 2, torch.zeros(9), torch.zeros(0), x)
    assert (len(caught), spoilt.left_out, spoilt.expected_variance()) == (1, 4, expected)


@each_method
def test_a_damaged_message_is_an_error_or_a_tensor_of_its_shape(name):
    rng, compressor, x = random.Random(0), compress.create(name), torch.randn(5, 60)
    x[2, 3] = math.inf
    data = compressor.compress(x).to_tensor()
    for length in (0, 5, 20, len(data) // 2, len(data) - 1, len(data) + 1):
        resized = data.repeat(2)[:length]
        with pytest.raises(ValueError, match="cut off|too long"):
            compress.Message.from_tensor(resized)
        if length > 40:  # Even if the header agrees with the new length.
            resized[9:17] = torch.tensor(list(struct.pack("<q", length)))
            with pytest.raises(ValueError, match="damaged"):
                compressor.decompress(compress.Message.from_tensor(resized))
    for place in [*range(60), *rng.choices(range(len(data)), k=60)]:
        spoilt = data.clone()
        spoilt[place] ^= rng.randrange(1, 256)
        try:
            result = compressor.decompress(compress.Message.from_tensor(spoilt))
        except ValueError:
            continue
        assert place >= 33 and result.shape == x.shape


def test_a_huge_size_is_refused_from_the_header():
    data = compress.create("sparse").compress(torch.zeros(100)).to_tensor()
    data[17:25] = torch.tensor(list(struct.pack("<q", 2**40)))
    with pytest.raises(ValueError, match="cannot hold the shape"):
        compress.Message.from_tensor(data)
    assert not round_trip("sparse", torch.zeros(300_000)).any()


def test_a_message_for_other_options_is_refused():
    message = compress.create("q").compress(torch.randn(100))
    for other in (compress.create("qinf"), compress.create("q", zero=False)):
        with pytest.raises(ValueError, match="another method or other options"):
            other.decompress(message)


@pytest.mark.parametrize("name", ["q", "nuq"])
def test_the_default_reads_and_resumes_what_was_stored_without_zero(name):
    old, new, x = compress.create(name, zero=False), compress.create(name), torch.randn(100)
    messages = old.compress(x), new.compress(x)
    expected = old.decompress(messages[0]), compress.create(name, zero=True).decompress(messages[1])
    assert new.decompress(messages[0]).equal(expected[0])
    with pytest.raises(ValueError, match="bits=3"):
        new.load_state_dict(compress.create(name, bits=3, zero=False).state_dict())
    assert 0 in new.levels

    compress.HookState(new).load_state_dict(compress.HookState(old).state_dict())
    assert new.state_dict() == old.state_dict() and new.levels.equal(old.levels)
    assert new.decompress(messages[1]).equal(expected[1])
    with pytest.raises(ValueError, match="zero=False"):
        compress.create(name, zero=True).load_state_dict(old.state_dict())


def test_a_code_without_a_level_is_refused():
    data = compress.create("trn").compress(torch.randn(100)).to_tensor()
    data[-1] = 255
    with pytest.raises(ValueError, match="code 3 has no level"):
        compress.create("trn").decompress(compress.Message.from_tensor(data))

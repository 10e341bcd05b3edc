"""Integer forms of tables, `level_bits` and `offset`."""

import pytest
import torch
from helpers import OBSERVERS, apply_levels, label, observed, relative_error
from torch.nn import functional as F

import nuq_observers as nuq
from nuq_observers import levels

UNSIGNED = nuq.FixedLevelsObserver.with_args(levels=torch.arange(16))


def test_the_integer_forms_of_the_papers_tables():
    expected = [0, 1, 2, 3, 4, 6, 8, 9, 12, 16, 18, 24, 32, 33, 36, 48]
    assert levels.integers(levels.apot(4, signed=False)).tolist() == expected
    assert levels.integers(levels.uniform(3)).tolist() == list(range(-7, 8, 2))
    assert levels.integers(levels.exponential(5))[16:].tolist() == [2**i for i in range(16)]
    assert levels.integers(levels.iq4_nl() * 0.37).equal(levels.iq4_nl().long())
    with pytest.raises(ValueError, match="level_bits"):
        levels.integers(levels.nf4())


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("bits", range(2, 9))
def test_each_apot_level_has_at_most_one_shift_for_each_term(bits, signed):
    table = levels.apot(bits, 2, signed)
    terms, integers = levels.shifts(table), levels.integers(table)
    assert [sum(2**shift for shift in own) for own in terms] == integers.abs().tolist()
    assert max(map(len, terms)) == -(-(bits - signed) // 2)
    torch.testing.assert_close(integers / integers.max(), table)


@pytest.mark.parametrize("factory", OBSERVERS, ids=label)
@pytest.mark.parametrize("grid", [{}, {"axis": 0}, {"group_size": 16}], ids=str)
def test_level_bits_costs_little(factory, grid):
    x = torch.nn.Parameter(torch.randn(64, 64))
    (observer := factory(level_bits=8, **grid))(x)
    assert levels.integers(observer.calculate_levels()[0]).abs().max() <= 128
    plain = relative_error(observed(factory, x, **grid), x)
    assert relative_error(apply_levels(observer, x), x) < 1.05 * plain


def test_levels_that_collide_move_apart_and_zero_stays():
    (observer := nuq.OptimalObserver(4, level_bits=5))(torch.randn(20_000).pow(5).relu())
    integers = levels.integers(observer.calculate_levels()[0])
    assert len(integers) == 16 and integers[0] == 0 and integers[-1] == 31


def test_levels_as_wide_as_their_integers_are_not_lost():
    (observer := nuq.OptimalObserver(8, level_bits=8))(torch.randn(100_000).abs())
    assert len(observer.calculate_levels()[0]) > 250


@pytest.mark.parametrize(
    "factory", [nuq.APoTObserver, nuq.ExponentialObserver, UNSIGNED], ids=label
)
@pytest.mark.parametrize("clip", ["mse", "max"])
@pytest.mark.filterwarnings("ignore:FixedLevelsObserver puts nearly all values on one level")
def test_an_offset_helps_after_gelu_and_never_hurts(factory, clip):
    def errors(x):
        return (
            relative_error(observed(factory, x, clip=clip, offset=on), x) for on in (False, True)
        )

    plain, moved = errors(F.gelu(torch.randn(50_000) - 1))
    # Powers of two crowd around one point, so the signed table stays.
    assert moved == plain if factory is nuq.ExponentialObserver else moved < 0.6 * plain
    for x in (torch.randn(50_000), torch.rand(50_000), -torch.rand(50_000), torch.zeros(9) - 2):
        plain, moved = errors(x)
        assert moved <= 1.001 * plain


def test_the_moved_table_is_apot_less_a_whole_number():
    (observer := nuq.APoTObserver(offset=True))(F.gelu(torch.randn(50_000)))
    moved = levels.integers(observer.calculate_levels()[0])
    assert moved[0] < 0 and (moved - moved[0]).equal(levels.integers(levels.apot(4, signed=False)))


def test_the_options_are_checked_and_belong_to_the_state():
    with pytest.raises(ValueError, match="offset=True needs one scale"):
        nuq.APoTObserver(offset=True, group_size=8)
    with pytest.raises(ValueError, match="level_bits must be an integer from 2 to 16"):
        nuq.OptimalObserver(level_bits=1)
    plain, moved = nuq.APoTObserver(), nuq.APoTObserver(offset=True)
    for source, target in ((plain, moved), (moved, plain)):
        with pytest.raises(RuntimeError, match="it has offset="):
            target.load_state_dict(source.state_dict())

import math
from fractions import Fraction

import ml_dtypes
import pytest
import torch
from helpers import DTYPES, GRANULARITIES, assert_same_bits, relative_error, seeded
from torch.fx.experimental.proxy_tensor import make_fx

import nuq_observers as nuq
from nuq_observers import ops

NF4 = nuq.levels.nf4()
LAYOUTS = {
    "strided": lambda x: x[::2, :, 1::2],
    "transposed": lambda x: x.transpose(0, 3),
    "expanded": lambda x: x[:1].expand(3, -1, -1, -1),
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "unaligned": lambda x: x.flatten()[1:181].view(2, 3, 5, 6),
    "one channel": lambda x: x[:, :1].contiguous(memory_format=torch.channels_last),
}


@pytest.mark.usefixtures("backend")
class TestOnEveryBackend:
    def test_integer_grids_round_as_torch_does(self):
        x = torch.cat([torch.arange(-40, 40) / 8, torch.randn(1000) * 3]).requires_grad_()
        ours = nuq.fake_quantize(x, torch.arange(-8, 8), 0.25)
        theirs = torch.fake_quantize_per_tensor_affine(x, 0.25, 0, -8, 7)
        assert torch.equal(ours, theirs)
        off_the_edge = x != 7.5 * 0.25
        ours, theirs = (torch.autograd.grad(y.sum(), x)[0][off_the_edge] for y in (ours, theirs))
        assert torch.equal(ours, theirs)

    @pytest.mark.parametrize(
        ("name", "dtype"), [("e2m1", ml_dtypes.float4_e2m1fn), ("e4m3", ml_dtypes.float8_e4m3fn)]
    )
    def test_minifloat_grids_round_as_ml_dtypes_does(self, name, dtype):
        levels = nuq.levels.minifloat(name)
        x = torch.cat([(levels[1:] + levels[:-1]) / 2, torch.randn(1000).clamp(-6, 6)])
        expected = x.numpy().astype(dtype).astype("float32")
        assert nuq.fake_quantize(x, levels, 1.0).tolist() == expected.tolist()

    def test_nearest_is_exact_where_the_midpoint_is_not_a_float(self):
        levels = (torch.randn(40) * 10 ** (torch.randn(40) * 4)).sort().values
        middles = (levels[1:] + levels[:-1]) / 2
        x = torch.cat([middles, middles.nextafter(levels[1:]), middles.nextafter(levels[:-1])])
        for value, rounded in zip(
            x.tolist(), nuq.fake_quantize(x, levels, 1.0).tolist(), strict=True
        ):
            least = min(abs(Fraction(value) - Fraction(level)) for level in levels.tolist())
            assert abs(Fraction(value) - Fraction(rounded)) == least

    def test_ties_count_from_the_positive_central_level(self):
        x = torch.tensor([-2.0, 0.0, 2.0])
        assert nuq.fake_quantize(x, [-3, -1, 1, 3], 1.0).tolist() == [-3, 1, 1]

    def test_computed_scales_match_a_loop_over_blocks(self):
        x = torch.randn(6, 37)

        def alone(block):
            scale = block.abs().max()
            return NF4[(block[..., None] / scale - NF4).abs().argmin(-1)] * scale

        assert torch.equal(nuq.fake_quantize(x, NF4), alone(x))
        assert torch.equal(
            nuq.fake_quantize(x, NF4, axis=-1), torch.stack([alone(c) for c in x.T]).T
        )
        groups = torch.stack([torch.cat([alone(g) for g in row.split(16)]) for row in x])
        assert torch.equal(nuq.fake_quantize(x, NF4, group_size=16), groups)

    @pytest.mark.parametrize("group_size", [None, 4])
    def test_a_table_for_each_channel(self, group_size):
        x, tables = torch.randn(2, 3, 10), torch.randn(3, 5).sort().values
        each = [nuq.fake_quantize(x[:, c], tables[c], group_size=group_size) for c in range(3)]
        assert torch.equal(
            nuq.fake_quantize(x, tables, axis=1, group_size=group_size), torch.stack(each, 1)
        )

    @pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
    @pytest.mark.parametrize("options", [{}, {"axis": 1}, {"axis": -1}, {"group_size": 4}], ids=str)
    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_layout_changes_nothing_and_is_kept(self, layout, options, rounding):
        x = LAYOUTS[layout](torch.randn(4, 3, 5, 6))
        before = x.clone()
        out, expected = (
            nuq.fake_quantize(t, NF4, **options, rounding=rounding, generator=seeded())
            for t in (x, x.contiguous())
        )
        assert torch.equal(out, expected) and torch.equal(x, before)
        assert out.stride() == torch.empty_like(x).stride()

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_non_finite_values_and_masks_spare_their_neighbours(self, dtype):
        clean = torch.randn(50).to(dtype)
        hard = torch.tensor([math.nan, math.inf, -math.inf, torch.finfo(dtype).min], dtype=dtype)
        out, top = nuq.fake_quantize(torch.cat([hard, clean]), NF4), clean.abs().max().item()
        assert out[0].isnan() and out[1:4].tolist() == [top, -top, -top]
        assert_same_bits(out[4:], nuq.fake_quantize(clean, NF4))

    @pytest.mark.parametrize(
        ("size", "dtype"), [(1e-30, torch.float32), (1e30, torch.float32), (1e-300, torch.float64)]
    )
    @pytest.mark.parametrize("options", GRANULARITIES, ids=str)
    def test_magnitude_does_not_matter(self, size, dtype, options):
        x = torch.randn(8, 64, dtype=dtype)
        errors = [relative_error(nuq.fake_quantize(t, NF4, **options), t) for t in (x, x * size)]
        assert errors[1] == pytest.approx(errors[0], rel=1e-3)

    @pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
    @pytest.mark.parametrize("options", GRANULARITIES, ids=str)
    def test_degenerate_data_comes_back(self, options, rounding):
        for x in (
            torch.zeros(3, 5),
            torch.full((3, 5), -2.5),
            torch.empty(0, 4),
            torch.empty(4, 0),
        ):
            assert torch.equal(
                nuq.fake_quantize(x, nuq.levels.uniform(3), **options, rounding=rounding), x
            )
        assert nuq.fake_quantize(torch.tensor(3.0), NF4, group_size=options.get("group_size")) == 3

    def test_float16_does_not_overflow_with_a_rounded_scale(self):
        x = torch.tensor([65504.0, 1.0]).half()
        assert nuq.fake_quantize(x, NF4, scale_dtype=torch.bfloat16).tolist() == [65504, 0]

    def test_stochastic_rounding_is_unbiased_and_uncorrelated(self):
        values, levels = torch.tensor([-1.0, -0.7, 0.01, 0.3, 0.99]), torch.tensor([-1, 0, 0.5])
        x = values.expand(40_000, 5)
        errors = nuq.fake_quantize(x, levels, scale_dtype=torch.bfloat16, rounding="stochastic") - x
        assert (errors.mean(0).abs() < 4.5 * errors.std(0) / 200).all()
        coins = nuq.fake_quantize(torch.zeros(2**17), [-1, 1], 1.0, rounding="stochastic")
        again = nuq.fake_quantize(torch.zeros(2**17), [-1, 1], 1.0, rounding="stochastic")
        for other in (again, *(coins.roll(lag) for lag in (1, 2, 8, 64, 1024, 2**16))):
            assert (coins * other).mean().abs() < 4.5 / 2**8

    @pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
    def test_a_stochastic_scale_covers_both_ends(self, scale_dtype):
        x, levels = torch.randn(500, 4), nuq.levels.iq4_nl()
        scale = nuq.quantize(
            x, levels, axis=0, scale_dtype=scale_dtype, rounding="stochastic"
        ).scale
        scaled = x / scale.float()[:, None]
        assert scaled.min() >= -127 and scaled.max() <= 113
        assert (torch.maximum(scaled.amin(1) / -127, scaled.amax(1) / 113) > 0.99).all()

    @pytest.mark.parametrize("seed", range(5))
    def test_rounding_is_monotonic_and_idempotent(self, seed):
        torch.manual_seed(seed)
        x, levels, scale = (
            torch.randn(999).sort().values,
            torch.randn(3 + 40 * seed).unique(),
            torch.randn(()),
        )
        once = nuq.fake_quantize(x, levels, scale)
        assert (once.diff() >= 0).all()
        assert torch.equal(nuq.fake_quantize(once, levels, scale), once)


def test_a_computed_scale_masks_no_gradient():
    x = torch.tensor([-5.0, 0.1, 1.0], requires_grad=True)
    nuq.fake_quantize(x, [0, 0.1, 1]).sum().backward()
    assert x.grad.tolist() == [1, 1, 1]


def test_the_scale_gradient_matches_torchs_learnable_fake_quantize():
    x, incoming = torch.randn(4, 200), torch.randn(4, 200)
    scale = torch.tensor([0.1, 0.2, 0.3, 0.4], requires_grad=True)
    ours = nuq.fake_quantize(x, torch.arange(-8, 8), scale, axis=0)
    theirs = torch._fake_quantize_learnable_per_channel_affine(x, scale, torch.zeros(4), 0, -8, 7)
    torch.testing.assert_close(*(torch.autograd.grad(y, scale, incoming) for y in (ours, theirs)))


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_the_levels_gradient_matches_indexing(rounding):
    x, incoming, levels = torch.randn(3, 50), torch.randn(3, 50), NF4.clone().requires_grad_()
    options = {"group_size": 10, "rounding": rounding}
    packed = nuq.quantize(x, levels, **options, generator=seeded())
    indexed = levels[packed.codes().long()] * packed.scale.repeat_interleave(10, -1)
    ours = nuq.fake_quantize(x, levels, **options, generator=seeded())
    torch.testing.assert_close(*(torch.autograd.grad(y, levels, incoming) for y in (ours, indexed)))


def test_second_derivatives_pass_through_the_mask():
    x = torch.tensor([0.4, 9.0], requires_grad=True)
    (first,) = torch.autograd.grad(
        nuq.fake_quantize(x, NF4, 1.0).square().sum(), x, create_graph=True
    )
    assert torch.autograd.grad(first.sum(), x)[0].tolist() == [2, 0]


def test_stochastic_rounding_follows_the_global_seed():
    x, draws = torch.randn(100), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(nuq.fake_quantize(x, NF4, rounding="stochastic"))
    assert torch.equal(draws[0], draws[1]) and not torch.equal(draws[0], draws[2])


def test_operators_pass_opcheck():
    x, scale = torch.randn(4, 3, 2, 5).contiguous(memory_format=torch.channels_last), torch.rand(3)
    grid = NF4, scale, 1, None
    codes = torch.ops.nuq.encode(x, *grid, None)
    learned = [t.clone().requires_grad_() for t in (x, NF4, scale)]
    for name, arguments in {
        "fake_quantize": (*learned, 1, None, torch.tensor(5), True),
        "scale_and_round": (learned[0], NF4, None, 2, torch.bfloat16, None),
        "mask_gradient": (x, *grid, torch.randn(x.shape, requires_grad=True)),
        "encode": (x, *grid, None),
        "quantize": (x, NF4, None, None, 2, torch.bfloat16, None, 1.0),
        "block_range": (x, None, 2),
        "block_scale": (x, NF4, 1, None, torch.float16, True),
        "pack": (codes, 4),
        "unpack": (ops.pack(codes, 4), 4, 120),
        "dequantize": (ops.pack(codes, 4), *grid, x.shape, torch.float16),
    }.items():
        results = torch.library.opcheck(getattr(torch.ops.nuq, name).default, arguments)
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.filterwarnings("ignore:.*trace")
@pytest.mark.parametrize("tracer", ["make_fx", "jit"])
def test_tracers_see_the_operator(tracer):
    if tracer == "jit" and torch.__version__ >= "2.16":
        pytest.skip("this torch has no jit.trace")
    x, other = torch.randn(2, 40)

    def rounded(x):
        return nuq.fake_quantize(x, NF4, group_size=8)

    is_jit = tracer == "jit"
    traced = torch.jit.trace(rounded, x, check_trace=False) if is_jit else make_fx(rounded)(x)
    assert torch.equal(traced(other), rounded(other))


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("function", [nuq.fake_quantize, nuq.quantize])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": torch.ones(3, dtype=torch.int32)}, TypeError, "torch.int32"),
        ({"x": torch.ones(3, dtype=torch.complex64)}, TypeError, "complex64"),
        ({"x": torch.eye(3).to_sparse()}, TypeError, "sparse_coo"),
        ({"x": [1.0]}, TypeError, "got list"),
        ({"levels": [1.0, 0.5]}, ValueError, "sorted and distinct.*1 before 0.5"),
        ({"levels": [0.0, 1.0, 1.0]}, ValueError, "sorted and distinct"),
        ({"levels": [0.0, math.nan, 1.0]}, ValueError, "finite, got nan"),
        ({"levels": [0.0, math.inf]}, ValueError, "finite, got inf"),
        ({"levels": torch.arange(257)}, ValueError, r"2 to 256, got \(257,\)"),
        ({"levels": NF4.expand(3, -1), "axis": 0}, ValueError, "axis of length 3"),
        ({"scale": torch.ones(3), "axis": 0}, ValueError, r"shape \(4,\), got \(3,\)"),
        ({"scale": torch.ones(8), "group_size": 4}, ValueError, r"shape \(4, 2\), got \(8,\)"),
        ({"scale": math.nan}, ValueError, "finite"),
        ({"scale": torch.ones((), device="meta")}, ValueError, "device, cpu, got meta"),
        ({"axis": 2}, ValueError, "axis 2 is out of range"),
        ({"group_size": 0}, ValueError, "at least 1, got 0"),
        ({"group_size": 2.0}, TypeError, "integer.*got 2.0"),
        ({"rounding": "up"}, ValueError, "'nearest', 'stochastic', got 'up'"),
        ({"scale_dtype": torch.int8}, ValueError, "got torch.int8"),
    ],
)
def test_bad_arguments(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(**{"x": torch.randn(4, 6), "levels": NF4, **arguments})


def test_a_float64_scale_is_narrowed_by_way_of_float32(backend):
    """It lies just above a tie of bfloat16. In float32 it is that tie, which goes to even."""
    x = torch.tensor([1 + 2**-8 + 2**-40], dtype=torch.float64)
    assert nuq.quantize(x, [0, 1], scale_dtype=torch.bfloat16).scale == 1

// The kernels, in compiler vector extensions. The build compiles this file once per instruction
// set.
#include "cpu/kernels.h"

#include "cpu/basis.h"
#include "cpu/block_float.h"
#include "cpu/histogram.h"
#include "cpu/linear.h"
#include "cpu/packing.h"
#include "cpu/ranges.h"
#include "cpu/rotation.h"
#include "cpu/rounding.h"
#include "cpu/step_passes.h"
#include "cpu/sweep.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "packing assumes little-endian words");

namespace nuq::NUQ_ISA {
namespace {

// Rounding

// Calls body(Stored{}, depth) with the grid's storage type and search depth.
template <class Body>
void with_format(const nuq_grid& grid, Body body) {
  with_dtype(grid.dtype, [&](auto stored) {
    with_depth(grid.level_count, [&](auto depth) { body(stored, depth); });
  });
}

template <class Stored, int kDepth, class Prepare = NoPreparation>
void round_values(const nuq_grid& grid, int64_t begin, int64_t end, const void* x, void* out,
                  Prepare prepare = {}) {
  Rounder<RealOf<Stored>, kDepth> rounder(grid, end - begin);
  Staging<Stored> input, output;
  const auto round = [&](const Tile<RealOf<Stored>>& tile) {
    rounder.round(tile, input.read(x, tile.begin, tile.count),
                  output.destination(out, tile.begin, tile.count));
    output.commit_levels(out, tile.begin, tile.count);
  };
  for_each_tile<RealOf<Stored>>(grid, begin, end, round, prepare);
}

void fake_quantize(const nuq_grid& grid, int64_t begin, int64_t end, const void* x, void* out) {
  with_format(grid, [&](auto stored, auto depth) {
    round_values<decltype(stored), depth>(grid, begin, end, x, out);
  });
}

void scale_and_round(const nuq_grid& grid, int64_t first_run, int64_t end_run, int scale_dtype,
                     const void* x, void* out) {
  with_format(grid, [&](auto stored, auto depth) {
    const int64_t begin = run_begin(grid, first_run);
    RunScaler<decltype(stored)> scaler(grid, x, begin, scale_dtype);
    round_values<decltype(stored), depth>(grid, begin, run_begin(grid, end_run), x, out,
                                          [&](int64_t stop) { scaler.scale_until(stop); });
  });
}

bool quantize(const nuq_grid& grid, int64_t begin, int64_t end, const void* x,
              const nuq_packing& job, int bits) {
  bool exceeded = false;
  with_format(grid, [&](auto stored, auto depth) {
    using Stored = decltype(stored);
    using Real = RealOf<Stored>;
    Rounder<Real, depth> rounder(grid, end - begin);
    RunScaler<Stored> scaler(grid, x, begin, static_cast<int>(job.scale_dtype));
    CodeWriter writer(job.packed, begin, bits);
    Staging<Stored> input;
    alignas(64) typename Lanes<Real>::Index codes[kTile];
    const auto round = [&](const Tile<Real>& tile) {
      const Real* values = input.read(x, tile.begin, tile.count);
      rounder.round(tile, values, codes);
      writer.add(codes, tile.count);
      if (job.exceeded) exceeded |= any_exceeds(values, tile.count, static_cast<Real>(job.limit));
    };
    for_each_tile<Real>(grid, begin, end, round, [&](int64_t stop) {
      if (job.computes_scales) scaler.scale_until(stop);
    });
    writer.finish();
  });
  return exceeded;
}

void mask_gradient(const nuq_grid& grid, int64_t begin, int64_t end, const void* x,
                   const void* gradient, void* out) {
  with_dtype(grid.dtype, [&](auto stored) {
    using Real = RealOf<decltype(stored)>;
    using V = Reals<Real>;
    Staging<decltype(stored)> input, incoming, output;
    for_each_tile<Real>(grid, begin, end, [&](const Tile<Real>& tile) {
      const GradientLimits<Real> limits(tile.levels, static_cast<int>(grid.level_count));
      const Real* values = input.read(x, tile.begin, tile.count);
      const Real* passed = incoming.read(gradient, tile.begin, tile.count);
      Real* to = output.destination(out, tile.begin, tile.count);
      tile.scales.for_each_vector([=](int i, V scale) {
        const V scaled = load<V>(values + i) / divisor(scale), through = load<V>(passed + i);
        store(to + i, limits.clip(scaled) ? V{} : through);
      });
      output.commit(out, tile.begin, tile.count);
    });
  });
}

// Training

int64_t measure_runs(const nuq_grid& grid, int64_t first_run, int64_t end_run, const nuq_step& step,
                     const void* x, void* out) {
  int64_t left_out = 0;
  with_dtype(grid.dtype, [&](auto stored) {
    RunMeasurer<decltype(stored)> runs(grid, step, x, first_run);
    const int64_t begin = run_begin(grid, first_run), end = run_begin(grid, end_run);
    if (out != nullptr) {
      with_depth(grid.level_count, [&](auto depth) {
        round_values<decltype(stored), depth>(grid, begin, end, x, out,
                                              [&](int64_t stop) { runs.measure_until(stop); });
      });
    }
    runs.measure_until(end);
    left_out = runs.left_out();
  });
  return left_out;
}

void run_gradients(const nuq_grid& grid, int64_t first_run, int64_t end_run,
                   const nuq_backward& job, double* sums) {
  with_format(grid, [&](auto stored, auto depth) {
    sum_runs<decltype(stored), depth>(grid, first_run, end_run, job, sums);
  });
}

void level_gradients(const nuq_grid& grid, int64_t part, const nuq_backward& job, double* sums) {
  with_format(grid, [&](auto stored, auto depth) {
    sum_levels<decltype(stored), depth>(grid, part, job, sums);
  });
}

// Packing

void dequantize(const nuq_grid& grid, int64_t begin, int64_t end, const uint8_t* packed,
                void* out) {
  const int bits = bits_for(grid.level_count);
  with_format(grid, [&](auto stored, auto depth) {
    using Real = RealOf<decltype(stored)>;
    Decoder<Real, depth> decoder;
    Staging<decltype(stored)> output;
    uint8_t codes[kTile + 8 + kVectorBytes] = {};
    for_each_tile<Real>(grid, begin, end, [&](const Tile<Real>& tile) {
      const int count = tile.count, lead = static_cast<int>(tile.begin % 8);
      const uint8_t* from = packed + tile.begin / 8 * bits;
      Real* to = output.destination(out, tile.begin, count);
      if (tile.begin == begin || grid.table_count > 1) {
        decoder.set_levels(tile.levels, static_cast<int>(grid.level_count));
      }
      if constexpr (Decoder<Real, depth>::kCanReadWords) {
        if (lead == 0 && tile.begin + count + 64 <= grid.size) {
          decoder.decode_words(tile, from, bits, to);
          return output.commit_levels(out, tile.begin, count);
        }
      }
      unpack(from, lead + count, bits, codes);
      decoder.decode(tile, codes + lead, to);
      output.commit_levels(out, tile.begin, count);
    });
  });
}

// Statistics

void run_range(const nuq_grid& grid, int64_t first_run, int64_t end_run, const void* x, void* low,
               void* high) {
  with_dtype(grid.dtype, [&](auto stored) {
    using Real = RealOf<decltype(stored)>;
    RangeReader<decltype(stored)> ranges(grid, x, first_run);
    for (int64_t run = first_run; run < end_run; ++run) {
      ranges.next(static_cast<Real*>(low)[run], static_cast<Real*>(high)[run]);
    }
  });
}

void scales_from_ranges(const nuq_grid& grid, int64_t first, int64_t end, int scale_dtype,
                        bool cover, const void* low, const void* high) {
  with_dtype(grid.dtype, [&](auto stored) {
    using Real = RealOf<decltype(stored)>;
    write_scales(grid, scale_dtype, cover, first, end - first,
                 static_cast<const Real*>(low) + first, static_cast<const Real*>(high) + first);
  });
}

void accumulate(const nuq_grid& grid, int64_t begin, int64_t end, const void* x,
                const nuq_histogram& histogram, PartialHistogram& part) {
  with_dtype(grid.dtype, [&](auto stored) {
    Accumulator<decltype(stored)>(grid, x, histogram, part).add(begin, end);
  });
}

}  // namespace

const Kernels kKernels = {fake_quantize,   scale_and_round, scales_from_ranges,
                          quantize,        dequantize,      mask_gradient,
                          run_range,       accumulate,      pack,
                          unpack,          linear,          change_basis,
                          rotate,          block_float,     measure_runs,
                          measure_columns, run_gradients,   level_gradients,
                          sweep_rows};

}  // namespace nuq::NUQ_ISA

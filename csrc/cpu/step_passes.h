// The passes of a training step over the values.
#pragma once

#include "cpu/ranges.h"
#include "cpu/rounding.h"
#include "step.h"

namespace nuq::NUQ_ISA {

// Measures runs, and writes their scales if those follow from one run each.
template <class Stored>
class RunMeasurer {
  using Real = RealOf<Stored>;

 public:
  RunMeasurer(const nuq_grid& grid, const nuq_step& step, const void* x, int64_t run)
      : grid_(grid), step_(step), ranges_(grid, step.scratch), reader_(grid, x, run), run_(run) {}

  int64_t left_out() const { return reader_.left_out(); }

  void measure_until(int64_t stop) {
    const int64_t first = run_;
    for (; reader_.position() < stop; ++run_) reader_.next(ranges_.low[run_], ranges_.high[run_]);
    if (step_.rule == NUQ_GIVEN || !ranges_.are_blocks || first == run_) return;
    if (grid_.table_count == 1 && step_.rule == NUQ_FOLLOW) {
      write_followed(first, run_);
    } else if (step_.rule != NUQ_FOLLOW) {
      write_scales(grid_, static_cast<int>(step_.scale_dtype), step_.rule == NUQ_COVER, first,
                   run_ - first, ranges_.low + first, ranges_.high + first);
    } else {
      for (int64_t run = first; run < run_; ++run) write_followed(run, run + 1);
    }
  }

 private:
  // For runs that share a table. With its operands in locals, the loop becomes vector code.
  void write_followed(int64_t first, int64_t end) const {
    const float* levels = levels_of_run(grid_, first);
    const Real extent = greater(-levels[0], levels[grid_.level_count - 1]);
    const Real *low = ranges_.low, *high = ranges_.high;
    const auto *fitted = static_cast<const Real*>(step_.fitted_scale),
               *before = static_cast<const Real*>(step_.fitted_absmax);
    Real* __restrict scale = static_cast<Real*>(grid_.scale);
    const auto write = [&](int64_t dtype) {
      for (int64_t i = first; i < end; ++i) {
        scale[i] = followed_scale(fitted[i], before[i], low[i], high[i], extent, dtype);
      }
    };
    step_.scale_dtype == NUQ_BFLOAT16 ? write(NUQ_BFLOAT16) : write(step_.scale_dtype);
  }

  const nuq_grid& grid_;
  const nuq_step& step_;
  const PartialRanges<Real> ranges_;
  RangeReader<Stored, true> reader_;
  int64_t run_;
};

// Measures the columns of some slabs. Returns how many values were not ordinary.
static int64_t measure_columns(const nuq_grid& grid, int64_t first_slab, int64_t end_slab,
                               const nuq_step& step, const void* x) {
  int64_t left_out = 0;
  with_dtype(grid.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    using Real = RealOf<Stored>;
    const PartialRanges<Real> ranges(grid, step.scratch);
    const int64_t columns = ranges.columns;
    for (int64_t slab = first_slab; slab < end_slab; ++slab) {
      Real* __restrict low = ranges.low + slab * columns, * __restrict high =
                                                              ranges.high + slab * columns;
      for (int64_t i = 0; i < columns; ++i) low[i] = INFINITY, high[i] = -INFINITY;
      const int64_t first = slab * ranges.kSlabLines;
      for (int64_t line = first; line < lesser(first + ranges.kSlabLines, ranges.lines); ++line) {
        const Stored* values = static_cast<const Stored*>(x) + line * columns;
        for (int64_t i = 0; i < columns; ++i) {
          const Real value = widen(values[i]) + 0;
          const bool counts = is_ordinary<Stored>(value);
          low[i] = lesser<Real>(counts ? value : INFINITY, low[i]);
          high[i] = greater<Real>(counts ? value : -INFINITY, high[i]);
          left_out += !counts;
        }
      }
    }
  });
  return left_out;
}

// Calls body(tile, values, gradients, codes) from `begin` to `end`.
template <class Stored, int kDepth, class Body>
void for_each_coded_tile(Rounder<RealOf<Stored>, kDepth>& rounder, const nuq_grid& grid,
                         int64_t begin, int64_t end, const nuq_backward& job, Body body) {
  using Real = RealOf<Stored>;
  Staging<Stored> input, incoming;
  alignas(64) typename Lanes<Real>::Index codes[kTile];
  for_each_tile<Real>(grid, begin, end, [&](const Tile<Real>& tile) {
    const Real* values = input.read(job.x, tile.begin, tile.count);
    rounder.round(tile, values, codes);
    body(tile, values, incoming.read(job.gradient, tile.begin, tile.count), codes);
  });
}

// Writes, for each run, the gradient of the logarithm of its scale.
template <class Stored, int kDepth>
void sum_runs(const nuq_grid& grid, int64_t run, int64_t end_run, const nuq_backward& job,
              double* sums) {
  using Real = RealOf<Stored>;
  const int64_t begin = run_begin(grid, run), end = run_begin(grid, end_run);
  int64_t run_end = run_begin(grid, run + 1);
  double sum = 0;
  Rounder<Real, kDepth> rounder(grid, end - begin);
  const auto add = [&](const Tile<Real>& tile, const Real* x, const Real* gradient, auto* codes) {
    const GradientLimits<Real> limits(tile.levels, static_cast<int>(grid.level_count));
    tile.scales.for_each_run([&](int first, int last, Real scale) {
      // One sum in the order of the values does not depend on where the tiles begin.
      for (int i = first; i < last; ++i) {
        const Real scaled = x[i] / divisor(scale);
        sum += scale_term<Real>(gradient[i], tile.levels[codes[i]], scaled, limits.clip(scaled));
      }
      if (tile.begin + last < run_end) return;
      sums[run++] = sum * scale;
      sum = 0, run_end = run_begin(grid, run + 1);
    });
  };
  for_each_coded_tile<Stored>(rounder, grid, begin, end, job, add);
}

// Writes the gradient of each level, over one of the TableParts.
template <class Stored, int kDepth>
void sum_levels(const nuq_grid& grid, int64_t part, const nuq_backward& job, double* sums) {
  using Real = RealOf<Stored>;
  const TableParts parts(grid);
  const int64_t first = part % parts.each * parts.kSize;
  const int64_t last = lesser(first + parts.kSize, parts.length);
  Rounder<Real, kDepth> rounder(grid, last - first);
  const auto add = [&](const Tile<Real>& tile, const Real*, const Real* gradient, auto* codes) {
    tile.scales.for_each_run([&](int begin, int end, Real scale) {
      for (int i = begin; i < end; ++i) sums[codes[i]] += gradient[i] * scale;
    });
  };
  for (int64_t k = first, length; k < last; k += length) {
    const int64_t begin = parts.values.at(part / parts.each, k);
    length = lesser(last - k, grid.table_run - k % grid.table_run);
    for_each_coded_tile<Stored>(rounder, grid, begin, begin + length, job, add);
  }
}

}  // namespace nuq::NUQ_ISA

// The range of each run of a grid, and the scale that follows from it.
#pragma once

#include "cpu/tiles.h"

namespace nuq::NUQ_ISA {

// Steps through a grid's runs.
template <class Stored, bool kCountsLeftOut = false>
class RangeReader {
  using Real = RealOf<Stored>;
  using V = Reals<Real>;

 public:
  RangeReader(const nuq_grid& grid, const void* x, int64_t run) : grid_(grid), x_(x) {
    begin_ = run_begin(grid, run);
    column_ = begin_ % grid.row;
  }

  // Where the next run begins.
  int64_t position() const { return begin_; }

  // How many values so far were not ordinary.
  int64_t left_out() const { return left_out_; }

  // The least and greatest ordinary value of the next run, or (inf, -inf) if it has none.
  NUQ_METHOD void next(Real& low, Real& high) {
    const int64_t length = lesser(grid_.run, grid_.row - column_);
    // The comparisons skip NaN by themselves. Infinities and masks are rare, and show at the ends.
    int64_t skipped = scan<false>(length, low, high);
    if (__builtin_expect(!(is_ordinary<Stored>(low) & is_ordinary<Stored>(high)), false)) {
      skipped = scan<true>(length, low, high);
    }
    left_out_ += skipped;
    begin_ += length;
    column_ = column_ + length == grid_.row ? 0 : column_ + length;
  }

 private:
  template <bool kCareful>
  NUQ_METHOD int64_t scan(int64_t length, Real& low, Real& high) {
    V lows = broadcast<Real>(INFINITY), highs = -lows;
    int64_t skipped = 0;
    for (int64_t done = 0; done < length; done += kTile) {
      const int count = static_cast<int>(lesser<int64_t>(kTile, length - done));
      const Real* values = input_.read(x_, begin_ + done, count);
      Indices<Real> numbers{};
      for (int i = 0; i < count; i += Lanes<Real>::kCount) {
        V value = load<V>(values + i);
        if constexpr (kCareful) value = is_ordinary<Stored>(value) ? value : broadcast<Real>(NAN);
        lows = lesser(value, lows);
        highs = greater(value, highs);
        if constexpr (kCountsLeftOut) numbers -= value == value;
      }
      if constexpr (kCountsLeftOut) {
        const auto sum = [](auto a, auto b) { return a + b; };
        skipped += count - reduce_lanes<typename Lanes<Real>::Index>(numbers, sum);
      }
    }
    // Adding zero turns -0 into +0, so the order of the values does not show.
    low = reduce_lanes<Real>(lows, [](auto a, auto b) { return lesser(a, b); }) + 0;
    high = reduce_lanes<Real>(highs, [](auto a, auto b) { return greater(a, b); }) + 0;
    return skipped;
  }

  const nuq_grid& grid_;
  const void* x_;
  int64_t begin_, column_, left_out_ = 0;
  Staging<Stored> input_;
};

// Writes `count` of the grid's scales, from `first` on.
template <class Real>
void write_scales(const nuq_grid& grid, int dtype, bool cover, int64_t first, int64_t count,
                  const Real* low, const Real* high) {
  Real* __restrict scale = static_cast<Real*>(grid.scale) + first;
  const auto write = [&](int64_t i, const float* levels, bool covers) {
    const Real bottom = levels[0], top = levels[grid.level_count - 1];
    scale[i] = scale_from_range(low[i], high[i], bottom, top, dtype, covers);
  };
  if (grid.table_count == 1 && !cover) {
    for (int64_t i = 0; i < count; ++i) write(i, grid.levels, false);
    return;
  }
  for (int64_t i = 0; i < count; ++i) write(i, levels_of_run(grid, first + i), cover);
}

}  // namespace nuq::NUQ_ISA

// The range of each run of a grid, and the scale that follows from it.
#pragma once

#include <limits>

#include "cpu/tiles.h"

namespace nuq::NUQ_ISA {

// Steps through a grid's runs.
template <class Stored, bool kCountsLeftOut = false>
class RangeReader {
  using Real = RealOf<Stored>;
  using V = Reals<Real>;

 public:
  RangeReader(const nuq_grid& grid, const void* x, int64_t run) : grid_(grid), x_(x) {
    first_ = begin_ = run_begin(grid, run);
    column_ = begin_ % grid.row;
  }

  // Where the next run begins.
  int64_t position() const { return begin_; }

  // How many values so far were not ordinary.
  int64_t left_out() const {
    int64_t count = begin_ - first_;
    for (int lane = 0; lane < Lanes<Real>::kCount; ++lane) count -= ordinary_[lane];
    return count;
  }

  // The least and greatest ordinary value of the next run, or (inf, -inf) if it has none.
  NUQ_METHOD void next(Real& low, Real& high) {
    const int64_t length = lesser(grid_.run, grid_.row - column_);
    // The comparisons skip NaN by themselves. Infinities and masks are rare, and show at the ends.
    Real least, most;
    Indices<Real> ordinary = scan<false>(length, least, most);
    if (__builtin_expect(!is_ordinary<Stored>(least) || !is_ordinary<Stored>(most), false)) {
      ordinary = scan<true>(length, least, most);
    }
    low = least, high = most;
    if constexpr (kCountsLeftOut) ordinary_ += ordinary;
    begin_ += length;
    column_ = column_ + length == grid_.row ? 0 : column_ + length;
  }

 private:
  template <bool kCareful>
  NUQ_METHOD Indices<Real> scan(int64_t length, Real& low, Real& high) {
    V lows = broadcast<Real>(INFINITY), highs = -lows;
    Indices<Real> numbers{};
    for (int64_t done = 0; done < length; done += kTile) {
      const int count = static_cast<int>(lesser<int64_t>(kTile, length - done));
      const Real* values = input_.read(x_, begin_ + done, count);
      for (int i = 0; i < count; i += Lanes<Real>::kCount) {
        V value = load<V>(values + i);
        if constexpr (kCareful) value = is_ordinary<Stored>(value) ? value : broadcast<Real>(NAN);
        lows = lesser(value, lows);
        highs = greater(value, highs);
        if constexpr (kCountsLeftOut) numbers -= value == value;
      }
    }
    // Adding zero turns -0 into +0, so the order of the values does not show. It also makes copies:
    // given the vectors themselves, GCC keeps them in memory throughout the loop.
    low = reduce_lanes<Real>(lows + 0, [](auto a, auto b) { return lesser(a, b); });
    high = reduce_lanes<Real>(highs + 0, [](auto a, auto b) { return greater(a, b); });
    return numbers;
  }

  const nuq_grid& grid_;
  const void* x_;
  int64_t first_, begin_, column_;
  Indices<Real> ordinary_{};  // How many values each lane has counted.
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

// Computes each run's scale just before its values are rounded, so that they are read only once
// from memory.
template <class Stored>
class RunScaler {
  using Real = RealOf<Stored>;

 public:
  RunScaler(const nuq_grid& grid, const void* x, int64_t begin, int dtype)
      : grid_(grid),
        dtype_(dtype),
        run_(begin / grid.row * runs_in_row(grid) + begin % grid.row / grid.run),
        ranges_(grid, x, run_) {}

  // For the runs that begin before `stop`, which is at most a tile further than the last time.
  __attribute__((noinline)) void scale_until(int64_t stop) {
    Real low[kTile], high[kTile];
    int count = 0;
    for (; ranges_.position() < stop; ++count) ranges_.next(low[count], high[count]);
    write_scales(grid_, dtype_, grid_.seed != nullptr, run_, count, low, high);
    run_ += count;
  }

 private:
  const nuq_grid& grid_;
  const int dtype_;
  int64_t run_;
  RangeReader<Stored> ranges_;
};

// Whether a value is NaN, or greater in magnitude than the limit. As integers, magnitudes keep
// their order, and NaN comes last.
template <class Real>
__attribute__((noinline)) static bool any_exceeds(const Real* values, int count, Real limit) {
  using Bits = typename Lanes<Real>::Index;
  Bits peak = 0;
  for (int i = 0; i < count; ++i)
    peak = greater<Bits>(peak, load<Bits>(values + i) & std::numeric_limits<Bits>::max());
  return peak > bit_cast<Bits>(limit);
}

}  // namespace nuq::NUQ_ISA

// Walks a grid tile by tile, and shows each tile as whole vectors of float or double with their
// scales. The kernels then need no case for storage types, granularities or ragged ends.
#pragma once

#include <type_traits>

#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace nuq::NUQ_ISA {

// A tile of a tensor, in place where its type and length allow, and otherwise through a copy.
template <class Stored>
class Staging {
  using Real = RealOf<Stored>;
  static constexpr bool kIsReal = std::is_same_v<Stored, Real>;
  static constexpr int kLanes = Lanes<Real>::kCount;

 public:
  // Spare lanes of the last vector hold NaN, which every statistic leaves out.
  const Real* read(const void* tensor, int64_t begin, int count) {
    const Stored* from = static_cast<const Stored*>(tensor) + begin;
    if constexpr (kIsReal) {
      if (count % kLanes == 0) return from;
      memcpy(copy_, from, count * sizeof(Real));
    } else {
      widen_all(from, count, copy_);
    }
    store(copy_ + count, broadcast<Real>(NAN));
    return copy_;
  }

  // Where to write a tile. commit() completes the write.
  Real* destination(void* tensor, int64_t begin, int count) {
    return kIsReal && count % kLanes == 0 ? static_cast<Real*>(tensor) + begin : copy_;
  }

  void commit(void* tensor, int64_t begin, int count) {
    Stored* to = static_cast<Stored*>(tensor) + begin;
    if constexpr (!kIsReal) {
      narrow_all(copy_, count, to);
    } else if (count % kLanes != 0) {
      memcpy(to, copy_, count * sizeof(Real));
    }
  }

  // As commit(), for level * scale.
  void commit_levels(void* tensor, int64_t begin, int count) {
    if constexpr (std::is_same_v<Stored, Half>) {
      for (int i = 0; i < count; ++i) copy_[i] = saturate<Half>(copy_[i]);
    }
    commit(tensor, begin, count);
  }

 private:
  alignas(64) Real copy_[kTile + kLanes];
};

// One number for each scale of the grid, spread over the values of consecutive tiles.
template <class Real>
class Spread {
  static constexpr int kLanes = Lanes<Real>::kCount;

 public:
  Spread(const nuq_grid& grid, const void* numbers, int64_t begin)
      : grid_(grid), numbers_(static_cast<const Real*>(numbers)) {
    const int64_t column = begin % grid.row;
    index_ = (begin / grid.row * runs_in_row(grid) + column / grid.run) % grid.scale_count;
    left_in_row_ = grid.row - column;
    left_in_run_ = lesser(grid.run - column % grid.run, left_in_row_);
  }

  int64_t left_in_run() const { return left_in_run_; }

  void advance(int count) {
    pieces_ = 0;
    starts_ = 0;
    for (int filled = 0; filled < count; ++pieces_) {
      const int length = static_cast<int>(lesser<int64_t>(left_in_run_, count - filled));
      starts_ |= filled;
      filled += length;
      piece_[pieces_] = {numbers_[index_], filled};
      consume(length);
    }
  }

  // Whether every run of the tile starts on a multiple of `step`, a power of two.
  bool runs_start_on(int step) const { return starts_ % step == 0; }

  // Calls body(begin, end, number) for each run of the tile.
  template <class Body>
  NUQ_METHOD void for_each_run(Body body) const {
    for (int piece = 0, begin = 0, pieces = pieces_; piece < pieces; ++piece) {
      const int end = piece_[piece].end;
      body(begin, end, piece_[piece].number);
      begin = end;
    }
  }

  // Calls body(i, numbers) for each vector of the tile.
  template <class Body>
  NUQ_METHOD void for_each_vector(Body body) const {
    if (runs_start_on(kLanes)) {
      return for_each_run([&](int begin, int end, Real number) {
        const auto numbers = broadcast(number);
        for (int i = begin; i < end; i += kLanes) body(i, numbers);
      });
    }
    alignas(64) Real spread[kTile + 2 * kLanes];
    for_each_run([&](int begin, int end, Real number) {
      for (int i = begin; i < end + kLanes - 1; i += kLanes) store(spread + i, broadcast(number));
    });
    for (int i = 0, count = piece_[pieces_ - 1].end; i < count; i += kLanes)
      body(i, load<Reals<Real>>(spread + i));
  }

 private:
  void consume(int count) {
    left_in_row_ -= count;
    left_in_run_ -= count;
    if (left_in_run_ > 0) return;
    if (left_in_row_ == 0) left_in_row_ = grid_.row;
    left_in_run_ = lesser(grid_.run, left_in_row_);
    if (++index_ == grid_.scale_count) index_ = 0;
  }

  const nuq_grid& grid_;
  const Real* numbers_;
  int64_t index_, left_in_row_, left_in_run_;
  int pieces_ = 0, starts_ = 0;
  struct {
    Real number;
    int end;
  } piece_[kTile];
};

template <class Real>
struct Tile {
  int64_t begin;
  int count;
  const float* levels;
  const Spread<Real>& scales;
};

// Runs this long get tiles of their own, which have one scale.
constexpr int kLongRun = 192;

struct NoPreparation {
  void operator()(int64_t) const {}
};

// Calls body(tile) from `begin` to `end`, each time after prepare(the tile's end).
// No tile spans two tables, or a multiple of 2^32.
template <class Real, class Body, class Prepare = NoPreparation>
NUQ_INLINE void for_each_tile(const nuq_grid& grid, int64_t begin, int64_t end, Body body,
                              Prepare prepare = {}) {
  Spread<Real> scales(grid, grid.scale, begin);
  while (begin < end) {
    int64_t stop = lesser(end, lesser(begin + kTile, (begin | 0xffffffff) + 1));
    if (grid.run >= kLongRun) stop = lesser(stop, begin + scales.left_in_run());
    const float* levels = grid.levels;
    if (grid.table_count > 1) {
      const int64_t channel = begin / grid.table_run;
      stop = lesser(stop, (channel + 1) * grid.table_run);
      levels += channel % grid.table_count * grid.level_count;
    }
    const int count = static_cast<int>(stop - begin);
    prepare(stop);
    scales.advance(count);
    body(Tile<Real>{begin, count, levels, scales});
    begin = stop;
  }
}

}  // namespace nuq::NUQ_ISA

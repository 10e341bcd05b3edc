// Block floating point. A patch of whole squares is read twice, the second time from the cache.
#pragma once

#include "cpu/draws.h"
#include "cpu/tiles.h"

namespace nuq::NUQ_ISA {

template <class Stored>
class PatchRounder {
  using Real = RealOf<Stored>;
  using V = Reals<Real>;
  using I = Indices<Real>;
  static constexpr int kLanes = Lanes<Real>::kCount;

 public:
  PatchRounder(const nuq_block_float& job, const void* x, void* out)
      : job_(job), x_(x), out_(out) {}

  void round(const Patch& patch) {
    const int width = static_cast<int>(lesser<int64_t>(kTile, patch.right - patch.left));
    const int side = static_cast<int>(lesser<int64_t>(job_.tile_columns, width));
    if (job_.reach == nullptr) find_peaks(patch, width);
    for (int first = 0; first < width; first += side) {
      const int end = lesser(first + side, width);
      const Real reach = job_.reach ? *static_cast<const Real*>(job_.reach) : peak(first, end);
      const V step = broadcast(block_step(reach, job_.mant_bits));
      for (int i = first; i < end + kLanes; i += kLanes) store(steps_ + i, step);
    }
    for_each_piece(patch, [&](int64_t begin, int count, int column) {
      job_.seed ? round_piece<true>(begin, count, steps_ + column)
                : round_piece<false>(begin, count, steps_ + column);
    });
  }

 private:
  // Calls body(begin, count, column). A patch wider than kTile is one square, and wraps around.
  template <class Body>
  NUQ_METHOD void for_each_piece(const Patch& patch, Body body) const {
    for (int64_t row = patch.top; row < patch.bottom; ++row) {
      const int64_t start = row * job_.columns + patch.left, end = start + patch.right - patch.left;
      for (int64_t begin = start, stop; begin < end; begin = stop) {
        const int column = static_cast<int>((begin - start) % kTile);
        stop = lesser(lesser(end, begin + kTile - column), (begin | 0xffffffff) + 1);
        body(begin, static_cast<int>(stop - begin), column);
      }
    }
  }

  NUQ_INLINE I sign_of(V value) { return bit_cast<I>(value) & bit_cast<I>(-V{}); }
  NUQ_INLINE V flip(V value, I sign) { return bit_cast<V>(bit_cast<I>(value) ^ sign); }

  // The largest ordinary magnitude in each column.
  void find_peaks(const Patch& patch, int width) {
    memset(peaks_, 0, (width + 2 * kLanes) * sizeof(Real));
    for_each_piece(patch, [&](int64_t begin, int count, int column) {
      const Real* values = input_.read(x_, begin, count);
      Real* peaks = peaks_ + column;
      for (int i = 0; i < count; i += kLanes) {
        const V value = load<V>(values + i);
        const V size = is_ordinary<Stored>(value) ? flip(value, sign_of(value)) : V{};
        store(peaks + i, greater(size, load<V>(peaks + i)));
      }
    });
  }

  NUQ_METHOD Real peak(int first, int end) const {
    V peaks{};
    for (; first + kLanes <= end; first += kLanes) peaks = greater(load<V>(peaks_ + first), peaks);
    Real found = reduce_lanes<Real>(peaks, [](auto a, auto b) { return greater(a, b); });
    for (; first < end; ++first) found = greater(peaks_[first], found);
    return found;
  }

  template <bool kStochastic>
  void round_piece(int64_t begin, int count, const Real* steps) {
    alignas(64) Real draws[kTile];
    if (kStochastic) fill_draws(*job_.seed, begin, count, draws);
    const Real* values = input_.read(x_, begin, count);
    Real* to = output_.destination(out_, begin, count);
    const V top = broadcast(largest_mantissa<Real>(job_.mant_bits));
    for (int i = 0; i < count; i += kLanes) {
      const V value = load<V>(values + i), step = load<V>(steps + i);
      const I sign = sign_of(value);
      const V scaled = flip(value, sign) / step;
      const V whole = kStochastic ? stochastic_integer<Real>(scaled, load<V>(draws + i))
                                  : nearest_integer<Real>(scaled);
      store(to + i, is_ordinary<Stored>(value) ? flip(lesser(whole, top) * step, sign) : value);
    }
    output_.commit(out_, begin, count);
  }

  const nuq_block_float& job_;
  const void* x_;
  void* out_;
  Staging<Stored> input_, output_;
  alignas(64) Real peaks_[kTile + 2 * kLanes], steps_[kTile + 2 * kLanes];
};

static void block_float(const nuq_block_float& job, int64_t first_patch, int64_t end_patch,
                        const void* x, void* out) {
  with_dtype(job.dtype, [&](auto stored) {
    PatchRounder<decltype(stored)> rounder(job, x, out);
    const Patches patches(job, patch_width(job));
    for (int64_t number = first_patch; number < end_patch; ++number) rounder.round(patches[number]);
  });
}

}  // namespace nuq::NUQ_ISA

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
  using Index = typename Lanes<Real>::Index;
  using Ints = typename Lanes<Real>::Ints;
  static constexpr int kLanes = Lanes<Real>::kCount;

 public:
  PatchRounder(const nuq_block_float& job, const void* x, void* out)
      : job_(job), x_(x), out_(out) {}

  // The patch that comes `next` is fetched while this one is rounded.
  void round(const Patch& patch, const Patch& next) {
    const int width = static_cast<int>(lesser<int64_t>(kTile, patch.right - patch.left));
    const int side = static_cast<int>(lesser<int64_t>(job_.tile_columns, width));
    bool careful = true;
    if (job_.reach == nullptr) {
      // Values that are not ordinary are rare, and show as the largest magnitude.
      find_peaks<false>(patch, width);
      careful = !is_ordinary<Stored>(-peak(0, width));
      if (careful) find_peaks<true>(patch, width);
    }
    for (int first = 0; first < width; first += side) {
      const int end = lesser(first + side, width);
      const Real reach = job_.reach ? *static_cast<const Real*>(job_.reach) : peak(first, end);
      const V step = broadcast(block_step(reach, job_.mant_bits));
      for (int i = first; i < end + kLanes; i += kLanes) store(steps_ + i, step);
    }
    ahead_ = ((next.top - patch.top) * job_.columns + next.left - patch.left) * sizeof(Stored);
    const auto round_piece =
        job_.seed
            ? (careful ? &PatchRounder::piece<true, true> : &PatchRounder::piece<true, false>)
            : (careful ? &PatchRounder::piece<false, true> : &PatchRounder::piece<false, false>);
    for_each_piece(patch, [&](int64_t begin, int count, int column) {
      (this->*round_piece)(begin, count, steps_ + column);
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

  // The largest magnitude in each column. As integers they keep their order, with NaN on top.
  template <bool kCareful>
  void find_peaks(const Patch& patch, int width) {
    memset(peaks_, 0, (width + 2 * kLanes) * sizeof(Index));
    for_each_piece(patch, [&](int64_t begin, int count, int column) {
      const Real* values = input_.read(x_, begin, count);
      Index* peaks = peaks_ + column;
      for (int i = 0; i < count; i += kLanes) {
        const V value = load<V>(values + i);
        I size = bit_cast<I>(value) ^ sign_of(value);
        if constexpr (kCareful) size &= is_ordinary<Stored>(value);
        store(peaks + i, greater(size, load<I>(peaks + i)));
      }
    });
  }

  NUQ_METHOD Real peak(int first, int end) const {
    I peaks{};
    for (; first + kLanes <= end; first += kLanes) peaks = greater(load<I>(peaks_ + first), peaks);
    Index found = reduce_lanes<Index>(peaks, [](auto a, auto b) { return greater(a, b); });
    for (; first < end; ++first) found = greater(peaks_[first], found);
    return bit_cast<Real>(found);
  }

  template <bool kStochastic, bool kCareful>
  void piece(int64_t begin, int count, const Real* steps) {
    alignas(64) Real draws[kTile];
    if (kStochastic) fill_draws(*job_.seed, begin, count, draws);
    const Real* values = input_.read(x_, begin, count);
    Real* to = output_.destination(out_, begin, count);
    const uintptr_t later = reinterpret_cast<uintptr_t>(x_) + begin * sizeof(Stored) + ahead_;
    const V top = broadcast(largest_mantissa<Real>(job_.mant_bits));
    for (int i = 0; i < count; i += kLanes) {
      __builtin_prefetch(reinterpret_cast<const void*>(later + i * sizeof(Stored)), 0, 2);
      const V value = load<V>(values + i), step = load<V>(steps + i);
      const I sign = sign_of(value);
      const V scaled = lesser(flip(value, sign) / step, top);
      V whole = nearest_integer<Real>(scaled);
      if constexpr (kStochastic) {
        const V lower = __builtin_convertvector(__builtin_convertvector(scaled, Ints), V);
        whole = lower + (rounds_up_from(lower, scaled, load<V>(draws + i)) ? V{} + 1 : V{});
      }
      const V rounded = flip(whole * step, sign);
      if constexpr (kCareful) {
        store(to + i, is_ordinary<Stored>(value) ? rounded : value);
      } else {
        store(to + i, rounded);
      }
    }
    output_.commit(out_, begin, count);
  }

  const nuq_block_float& job_;
  const void* x_;
  void* out_;
  Staging<Stored> input_, output_;
  uintptr_t ahead_ = 0;
  alignas(64) Index peaks_[kTile + 2 * kLanes];
  alignas(64) Real steps_[kTile + 2 * kLanes];
};

static void block_float(const nuq_block_float& job, int64_t first_patch, int64_t end_patch,
                        const void* x, void* out) {
  with_dtype(job.dtype, [&](auto stored) {
    PatchRounder<decltype(stored)> rounder(job, x, out);
    const Patches patches(job, patch_width(job));
    for (int64_t number = first_patch; number < end_patch; ++number) {
      rounder.round(patches[number], patches[number + 1]);
    }
  });
}

}  // namespace nuq::NUQ_ISA

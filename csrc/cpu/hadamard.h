// The stages of a Hadamard transform, without its norm.
#pragma once

#include <utility>

#include "cpu/simd.h"

namespace nuq::NUQ_ISA {

template <class Real>
class Hadamard {
  using V = Reals<Real>;
  static constexpr int kLanes = Lanes<Real>::kCount;
  using EachLane = std::make_integer_sequence<int, kLanes>;

 public:
  // The stages whose pairs lie in one vector.
  template <int kGap = 1>
  NUQ_INLINE V across(V value, int64_t width = kLanes) {
    if constexpr (kGap < kLanes) {
      if (kGap < width) return across<2 * kGap>(butterfly<kGap>(value, EachLane{}), width);
    }
    return value;
  }

  // The other stages, up to three for each trip through the cache.
  static void between_vectors(Real* values, int64_t width) {
    int64_t gap = kLanes;
    for (; 8 * gap <= width && 16 * gap != width; gap *= 8) stages<8>(values, width, gap);
    for (; 4 * gap <= width; gap *= 4) stages<4>(values, width, gap);
    if (gap < width) stages<2>(values, width, gap);
  }

 private:
  template <int kGap, int... kLane>
  NUQ_INLINE V butterfly(V value, std::integer_sequence<int, kLane...>) {
    return V{value[kLane ^ kGap]...} + value * V{(kLane & kGap ? -1 : 1)...};
  }

  template <int kCount>
  NUQ_INLINE void stages(Real* values, int64_t width, int64_t gap) {
    for (Real* block = values; block < values + width; block += kCount * gap) {
      for (Real* at = block; at < block + gap; at += kLanes) {
        V held[kCount];
#pragma GCC unroll 8
        for (int i = 0; i < kCount; ++i) held[i] = load<V>(at + i * gap);
#pragma GCC unroll 3
        for (int step = 1; step < kCount; step *= 2) {
#pragma GCC unroll 8
          for (int i = 0; i < kCount; ++i) {
            if (i & step) continue;
            const V a = held[i], b = held[i | step];
            held[i] = a + b, held[i | step] = a - b;
          }
        }
#pragma GCC unroll 8
        for (int i = 0; i < kCount; ++i) store(at + i * gap, held[i]);
      }
    }
  }
};

}  // namespace nuq::NUQ_ISA

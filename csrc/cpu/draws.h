// The random numbers of stochastic rounding.
#pragma once

#include "cpu/simd.h"

namespace nuq::NUQ_ISA {

// Writes random_bits() for the values from `begin` on, in whole vectors. They must not span a
// multiple of 2^32. In a loop of their own, the draws leave the registers to the rounding.
template <class Real>
NUQ_INLINE void fill_draws(uint64_t key, int64_t begin, int count, Real* draws) {
  constexpr int kLanes = Lanes<Real>::kCount;
  const auto index_high = static_cast<uint32_t>(begin >> 32);
  typename Lanes<Real>::Words index_low{};
  for (int lane = 0; lane < kLanes; ++lane) index_low[lane] = static_cast<uint32_t>(begin + lane);
  for (int i = 0; i < count; i += kLanes, index_low += kLanes) {
    const auto bits = bit_cast<typename Lanes<Real>::Ints>(random_bits(key, index_high, index_low));
    store(draws + i, __builtin_convertvector(bits, Reals<Real>));
  }
}

}  // namespace nuq::NUQ_ISA

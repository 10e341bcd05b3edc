// Block floating point. A warp reads its square twice, the second time from the cache.
#pragma once

#include "cuda/walk.cuh"

namespace nuq {

// Calls body(index) for this lane's share of a square, which need not be as wide as a warp.
template <class Body>
__device__ __forceinline__ void for_each_value_of(const Patch& square, int64_t columns, Body body) {
  const int64_t width = square.right - square.left;
  const int span = static_cast<int>(lesser<int64_t>(width, kWarp + 1)), lane = threadIdx.x % kWarp;
  const int rows_ahead = kWarp / span, columns_ahead = kWarp % span;
  for (int64_t row = square.top + lane / span, column = lane % span; row < square.bottom;) {
    body(row * columns + square.left + column);
    row += rows_ahead, column += columns_ahead;
    if (column >= width) ++row, column -= width;
  }
}

template <class Stored, class Real = RealOf<Stored>>
NUQ_KERNEL block_float(const __grid_constant__ nuq_block_float job,
                       const __grid_constant__ Patches squares, const Stored* x, Stored* out) {
  const Real top = largest_mantissa<Real>(job.mant_bits);
  const uint64_t key = job.seed ? *job.seed : 0;
  for (int64_t n = thread_number() / kWarp; n < squares.count; n += thread_count() / kWarp) {
    const Patch square = squares[n];
    Real reach = job.reach ? *static_cast<const Real*>(job.reach) : 0;
    if (job.reach == nullptr) {
      for_each_value_of(square, job.columns, [&](int64_t i) {
        const Real value = widen(x[i]);
        if (is_ordinary<Stored>(value)) reach = greater<Real>(fabs(value), reach);
      });
      reach = reduce_lanes(reach, kWarp, [](Real a, Real b) { return greater(a, b); });
    }
    const Real step = block_step(reach, job.mant_bits);
    for_each_value_of(square, job.columns, [&](int64_t i) {
      const Real value = widen(x[i]), scaled = fabs(value) / step;
      Real whole = nearest_integer<Real>(scaled);
      if (job.seed) {
        const auto draw =
            random_bits(key, static_cast<uint32_t>(i >> 32), static_cast<uint32_t>(i));
        whole = floor(scaled);
        whole += rounds_up_from<Real>(whole, scaled, static_cast<Real>(draw));
      }
      const Real rounded = copysign(lesser(whole, top) * step, value);
      narrow(is_ordinary<Stored>(value) ? rounded : value, out[i]);
    });
  }
}

}  // namespace nuq

// Rounding to nearest under one scale. That is folded into the table, so no value is divided.
#pragma once

#include "cuda/search.cuh"

namespace nuq {

// Floats as integers in the same order, and back.
__device__ __forceinline__ int32_t in_order(int32_t bits) {
  return bits < 0 ? bits ^ INT32_MAX : bits;
}

// The greatest x for which x / scale does not exceed a finite threshold. The scale is positive.
__device__ __forceinline__ float fold(float threshold, float scale) {
  const auto rank = [](float x) -> int64_t { return in_order(bit_cast<int32_t>(x)); };
  const auto of_rank = [](int64_t r) { return bit_cast<float>(in_order(static_cast<int32_t>(r))); };
  int64_t within = rank(-INFINITY), beyond = rank(INFINITY);
  const auto narrow_at = [&](int64_t r) {
    if (r > within && r < beyond) (of_rank(r) / scale > threshold ? beyond : within) = r;
  };
  // It lies beside the product, unless something underflows or overflows.
  narrow_at(rank(threshold * scale) - 2), narrow_at(rank(threshold * scale) + 2);
  while (beyond - within > 1) narrow_at((within + beyond) / 2);
  return of_rank(within);
}

template <class Stored>
class FoldedTable {
 public:
  struct Memory {
    Tree<float> tree;
    Stored results[kMaxLevels];
  };

  // The whole block must call this.
  __device__ FoldedTable(const Grid<Stored>& grid, Memory& memory)
      : memory_(memory), bits_(grid.bits) {
    const float scale = *grid.scale, size = fabsf(divisor(scale));
    sign_ = scale < 0 ? -1 : 1;
    largest_ = size < INFINITY ? INFINITY : Format<float>::kLargest;
    const int count = grid.level_count, i = threadIdx.x;
    if (i < count)
      narrow(keep_nan(scale, saturate<Stored>(grid.levels[i] * scale)), memory.results[i]);
    if (i + 1 < 1 << bits_) {
      const float own =
          threshold<float>(grid.levels, count, central_level(grid.levels, count), false, i);
      memory.tree.set(i, bits_, i + 1 < count ? fold(own, size) : INFINITY);
    }
    __syncthreads();  // The table is written.
  }

  template <int N>
  __device__ __forceinline__ Pack<Stored, N> round(const Pack<Stored, N>& given) const {
    float values[N];
    int code[N];
    for (int i = 0; i < N; ++i) values[i] = widen(given.item[i]) * sign_;
    memory_.tree.count_below(values, bits_, code);
    Pack<Stored, N> result;
    for (int i = 0; i < N; ++i) {
      result.item[i] = memory_.results[code[i]];
      if (!(fabsf(values[i]) <= largest_)) narrow(NAN, result.item[i]);
    }
    return result;
  }

 private:
  const Memory& memory_;
  const int bits_;
  float sign_;
  float largest_;  // Of the magnitudes whose quotient is a number.
};

// For tensors that start on 16 bytes, and are not of float64.
template <class Stored>
NUQ_KERNEL round_with_one_scale(const __grid_constant__ Grid<Stored> grid, const Stored* x,
                                Stored* out) {
  constexpr int N = kPackSize<Stored>;
  __shared__ typename FoldedTable<Stored>::Memory memory;
  const int64_t whole = grid.size / N * N, stride = thread_count() * N;
  int64_t first = thread_number() * N;
  // Each pack is on its way while the table, or the pack before it, is worked on.
  Pack<uint32_t, 4> next = {};
  const auto fetch = [&](int64_t from) {
    if (from < whole) next = load<4>(reinterpret_cast<const uint32_t*>(x + from));
  };
  fetch(first);
  const FoldedTable<Stored> table(grid, memory);
#pragma unroll 1
  for (; first < whole; first += stride) {
    const auto values = bit_cast<Pack<Stored, N>>(next);
    fetch(first + stride);
    store(out + first, table.round(values));
  }
  if (const int64_t i = whole + thread_number(); i < grid.size)
    store(out + i, table.round(load<1>(x + i)));
}

}  // namespace nuq

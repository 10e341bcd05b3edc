// Finds each value's level: in shared memory for one table, and in place for a table per channel.
#pragma once

#include "cuda/walk.cuh"

namespace nuq {

template <class Stored>
class Search {
  using Real = RealOf<Stored>;

 public:
  struct Memory {
    // Node n has the children 2n and 2n + 1, so each step reads from neighbouring banks.
    Real tree[kMaxLevels];
    float levels[kMaxLevels];
  };

  // The whole block must call this. Unless `is_used`, the levels are not read.
  __device__ Search(const Grid<Stored>& grid, Memory& memory, bool is_used = true)
      : grid_(grid), memory_(memory), key_(grid.seed ? *grid.seed : 0) {
    static_assert(kThreads >= kMaxLevels);
    if (!is_used || grid.table_count.value > 1) return;
    const int count = grid.level_count, i = threadIdx.x;
    if (i < count) memory.levels[i] = grid.levels[i];
    __syncthreads();
    if (i + 1 < 1 << grid.bits) {
      const int node = ((1 << grid.bits) + i + 1) >> __ffs(i + 1);
      const int central = central_level(memory.levels, count);
      memory.tree[node] = threshold<Real>(memory.levels, count, central, grid.seed != nullptr, i);
    }
    __syncthreads();
  }

  // The codes and levels of the values from index `first` on.
  template <int N>
  __device__ __forceinline__ void choose(int64_t first, const Real (&scaled)[N], int (&code)[N],
                                         Real (&level)[N]) const {
    if constexpr (N == 1) {
      if (grid_.table_count.value > 1) {
        const float* levels = grid_.levels_at(first);
        code[0] = search_in_place(levels, scaled[0]);
        return finish(levels, first, scaled, code, level);
      }
    }
    for (int i = 0; i < N; ++i) code[i] = 1;
#pragma unroll 1
    for (int step = 0; step < grid_.bits; ++step) {
      for (int i = 0; i < N; ++i) code[i] = 2 * code[i] + (scaled[i] > memory_.tree[code[i]]);
    }
    for (int i = 0; i < N; ++i) code[i] -= 1 << grid_.bits;
    finish(memory_.levels, first, scaled, code, level);
  }

 private:
  template <int N>
  __device__ __forceinline__ void finish(const float* levels, int64_t first,
                                         const Real (&scaled)[N], int (&code)[N],
                                         Real (&level)[N]) const {
    if (grid_.seed != nullptr) {
      // A pack starts on a multiple of its size, so its indices share their upper half.
      const auto high = static_cast<uint32_t>(first >> 32), low = static_cast<uint32_t>(first);
      for (int i = 0; i < N; ++i) {
        const auto draw = static_cast<Real>(random_bits(key_, high, low + i));
        code[i] += rounds_up<Real>(scaled[i], levels[code[i]], levels[code[i] + 1], draw);
      }
    }
    for (int i = 0; i < N; ++i) level[i] = levels[code[i]];
  }

  // The number of thresholds below the value, with only the one that matters being computed.
  __device__ int search_in_place(const float* levels, Real scaled) const {
    int below = 0;
    for (int step = 1 << (grid_.bits - 1); step > 0; step /= 2) {
      if (below + step < grid_.level_count - 1 && scaled > levels[below + step]) below += step;
    }
    if (grid_.seed != nullptr) return below;
    const bool up = scaled > nearest_threshold<Real>(levels, below, below);
    if (up == (scaled > nearest_threshold<Real>(levels, below, below + 1))) return below + up;
    const int central = central_level(levels, grid_.level_count);  // Only a tie needs it.
    return below + (scaled > nearest_threshold<Real>(levels, below, central));
  }

  const Grid<Stored>& grid_;
  const Memory& memory_;
  const uint64_t key_;
};

}  // namespace nuq

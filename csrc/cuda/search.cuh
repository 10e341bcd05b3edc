// Finds each value's level: in shared memory for one table, and in place for a table per channel.
#pragma once

#include "cuda/walk.cuh"

namespace nuq {

// Sorted thresholds, in shared memory. Node n has the children 2n and 2n + 1, so each step of a
// search reads from neighbouring banks.
template <class Real>
class Tree {
 public:
  // For i < 2^bits - 1.
  __device__ void set(int i, int bits, Real threshold) {
    nodes_[((1 << bits) + i + 1) >> __ffs(i + 1)] = threshold;
  }

  // The number of thresholds below each value. Counting in bytes spares each step a shift.
  template <int N>
  __device__ __forceinline__ void count_below(const Real (&values)[N], int bits,
                                              int (&count)[N]) const {
    constexpr unsigned kNode = sizeof(Real);
    unsigned at[N];
    for (int i = 0; i < N; ++i) at[i] = values[i] > nodes_[1] ? 3 * kNode : 2 * kNode;
#pragma unroll 1
    for (int step = 1; step < bits; ++step) {
      for (int i = 0; i < N; ++i) {
        const Real node =
            *reinterpret_cast<const Real*>(reinterpret_cast<const char*>(nodes_) + at[i]);
        at[i] = values[i] > node ? 2 * at[i] + kNode : 2 * at[i];
      }
    }
    for (int i = 0; i < N; ++i) count[i] = at[i] / kNode - (1 << bits);
  }

 private:
  Real nodes_[kMaxLevels];
};

template <class Stored>
class Search {
  using Real = RealOf<Stored>;

 public:
  struct Memory {
    Tree<Real> tree;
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
      const int central = central_level(memory.levels, count);
      memory.tree.set(i, grid.bits,
                      threshold<Real>(memory.levels, count, central, grid.seed != nullptr, i));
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
    memory_.tree.count_below(scaled, grid_.bits, code);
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

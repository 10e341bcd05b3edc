// How threads divide a grid among them: in packs of 16 bytes where they can, else value by value.
#pragma once

#include <cuda_runtime.h>

#include "grid.h"

// With room for four blocks, the compiler may use 64 registers, and need not spill.
#define NUQ_KERNEL __global__ void __launch_bounds__(kThreads, 4)

namespace nuq {

constexpr int kWarp = 32, kThreads = 256;
constexpr unsigned kWholeWarp = 0xffffffffu;

template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  T item[N];
};

template <class Stored>
constexpr int kPackSize = 16 / sizeof(Stored);

template <int N>
struct Width {
  static constexpr int kValue = N;
};

template <int N, class T>
__device__ __forceinline__ Pack<T, N> load(const T* from) {
  return *reinterpret_cast<const Pack<T, N>*>(from);
}

template <int N, class T>
__device__ __forceinline__ void store(T* to, const Pack<T, N>& pack) {
  *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

__device__ __forceinline__ int64_t thread_number() {
  return int64_t{blockIdx.x} * kThreads + threadIdx.x;
}
__device__ __forceinline__ int64_t thread_count() { return int64_t{gridDim.x} * kThreads; }

// Combines a value over each `width` neighbouring lanes. The whole warp must call it.
template <class T, class Combine>
__device__ __forceinline__ T reduce_lanes(T value, int width, Combine combine) {
  for (int step = width / 2; step > 0; step /= 2) {
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, step));
  }
  return value;
}

template <class T>
__device__ __forceinline__ T warp_sum(T value) {
  return reduce_lanes(value, kWarp, [](T a, T b) { return a + b; });
}

// Combines a value over the block, for every thread. The whole block must call it.
template <class T, class Combine>
__device__ __forceinline__ T reduce_block(T value, Combine combine) {
  __shared__ T of_warps[kThreads / kWarp];
  value = reduce_lanes(value, kWarp, combine);
  __syncthreads();  // The last call's readers are done.
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = value;
  __syncthreads();  // Every warp has written.
  value = of_warps[0];
  for (int warp = 1; warp < kThreads / kWarp; ++warp) value = combine(value, of_warps[warp]);
  return value;
}

// Divides numbers below 2^63 by a multiplication, as a GPU has no instruction for division.
struct Divisor {
  explicit Divisor(int64_t divisor) : value(divisor) {
    while ((uint64_t{1} << shift) < static_cast<uint64_t>(divisor)) ++shift;
    magic = static_cast<uint64_t>((__uint128_t{1} << (63 + shift)) / divisor) + 1;
  }

  __device__ int64_t quotient(int64_t n) const {
    return static_cast<int64_t>(__umul64hi(static_cast<uint64_t>(n) << 1, magic) >> shift);
  }
  __device__ int64_t remainder(int64_t n) const { return n - quotient(n) * value; }

  int64_t value;
  uint64_t magic;
  int shift = 0;
};

// The values from `begin` to `end`, which share the scale of that index.
struct Run {
  int64_t index, begin, end;
};

// A nuq_grid, as the kernels take it.
template <class Stored>
struct Grid {
  using Real = RealOf<Stored>;

  // `aligned` says that every tensor of the call starts on 16 bytes.
  Grid(const nuq_grid& grid, bool aligned)
      : size(grid.size),
        runs(run_count(grid)),
        row(grid.row),
        run(grid.run),
        row_runs(runs_in_row(grid)),
        scale_count(grid.scale_count),
        table_run(grid.table_run),
        table_count(grid.table_count),
        level_count(static_cast<int>(grid.level_count)),
        bits(bits_for(grid.level_count)),
        levels(grid.levels),
        scale(static_cast<Real*>(grid.scale)),
        seed(grid.seed),
        uses_packs(aligned && grid.table_count == 1),
        runs_are_packs(uses_packs && grid.row % kPackSize<Stored> == 0 &&
                       grid.run % kPackSize<Stored> == 0) {
    form_teams(kPackSize<Stored>);
  }

  // For lanes that each take `share` values of a run at a time.
  void form_teams(int share) {
    for (team = 1; team < kWarp && team * share < run.value;) team *= 2;
  }

  __device__ Run run_at(int64_t i) const {
    if (scale_count.value == 1) return {0, 0, size};
    const int64_t line = row.quotient(i), column = run.quotient(i - line * row.value);
    return run_in(line, column);
  }

  __device__ Run run_number(int64_t number) const {
    const int64_t line = row_runs.quotient(number);
    return run_in(line, number - line * row_runs.value);
  }

  __device__ const float* levels_at(int64_t i) const {
    if (table_count.value == 1) return levels;
    return levels + table_count.remainder(table_run.quotient(i)) * level_count;
  }

  int64_t size, runs;
  Divisor row, run, row_runs, scale_count, table_run, table_count;
  int level_count, bits;
  int team;  // The lanes that share a run.
  const float* levels;
  Real* scale;
  const int64_t* seed;
  bool uses_packs, runs_are_packs;

 private:
  __device__ Run run_in(int64_t line, int64_t column) const {
    const int64_t number = line * row_runs.value + column, start = line * row.value;
    const int64_t begin = start + column * run.value;
    return {number < scale_count.value ? number : scale_count.remainder(number), begin,
            lesser(begin + run.value, start + row.value)};
  }
};

// Calls body(Width<N>, first, scale index) so that every value is in one call.
template <class Stored, class Body>
__device__ __forceinline__ void for_each_pack(const Grid<Stored>& grid, Body body) {
  constexpr int N = kPackSize<Stored>;
  for (int64_t first = thread_number() * N; first < grid.size; first += thread_count() * N) {
    const Run run = grid.run_at(first);
    if (grid.uses_packs && first + N <= run.end) {
      body(Width<N>{}, first, run.index);
      continue;
    }
#pragma unroll 1
    for (int64_t i = first; i < lesser(first + N, grid.size); ++i) {
      body(Width<1>{}, i, grid.run_at(i).index);
    }
  }
}

// Gives each run to a team of lanes. Teams past the last run get an empty one, so that whole warps
// stay together for their shuffles.
template <class Stored, class Body>
__device__ __forceinline__ void for_each_run(const Grid<Stored>& grid, Body body) {
  const int shift = __ffs(grid.team) - 1, in_warp = threadIdx.x % kWarp >> shift;
  for (int64_t number = thread_number() >> shift; number - in_warp < grid.runs;
       number += thread_count() >> shift) {
    body(number < grid.runs ? grid.run_number(number) : Run{0, 0, 0});
  }
}

template <class Stored>
__device__ __forceinline__ int lane_in_team(const Grid<Stored>& grid) {
  return threadIdx.x & (grid.team - 1);
}

// Calls body(Width<N>, first) for this lane's share of a run.
template <class Stored, class Body>
__device__ __forceinline__ void for_each_pack_of(const Run& run, const Grid<Stored>& grid,
                                                 Body body) {
  constexpr int N = kPackSize<Stored>;
  if (grid.runs_are_packs) {
    for (int64_t i = run.begin + lane_in_team(grid) * N; i < run.end; i += grid.team * N) {
      body(Width<N>{}, i);
    }
  } else {
#pragma unroll 1
    for (int64_t i = run.begin + lane_in_team(grid); i < run.end; i += grid.team)
      body(Width<1>{}, i);
  }
}

}  // namespace nuq

// Kernels that measure values: ranges, the scales that follow from them, and histograms.
#pragma once

#include "cuda/walk.cuh"

namespace nuq {

// The least and greatest ordinary value of a run, for every lane of its team. Returns how many of
// this lane's values were not ordinary.
template <class Stored, class Real>
__device__ __forceinline__ int range_of(const Run& run, const Grid<Stored>& grid, const Stored* x,
                                        Real& low, Real& high) {
  low = INFINITY, high = -INFINITY;
  int left_out = 0;
  for_each_pack_of(run, grid, [&](auto width, int64_t first) {
    const auto values = load<decltype(width)::kValue>(x + first);
    for (const Stored& stored : values.item) {
      const Real value = widen(stored);
      if (is_ordinary<Stored>(value)) low = lesser(value, low), high = greater(value, high);
      left_out += !is_ordinary<Stored>(value);
    }
  });
  // Adding zero turns -0 into +0, so the order of the values does not show.
  low = reduce_lanes(low, grid.team, [](Real a, Real b) { return lesser(a, b); }) + 0;
  high = reduce_lanes(high, grid.team, [](Real a, Real b) { return greater(a, b); }) + 0;
  return left_out;
}

template <class Stored, class Real>
__device__ __forceinline__ Real scale_of(const Run& run, const Grid<Stored>& grid, Real low,
                                         Real high, int dtype, bool cover) {
  const float* levels = grid.levels_at(run.begin);
  return scale_from_range<Real>(low, high, levels[0], levels[grid.level_count - 1], dtype, cover);
}

// Writes the scale that a run's range gives, and returns it to every lane of the team.
template <class Stored>
__device__ __forceinline__ RealOf<Stored> compute_scale(const Run& run, const Grid<Stored>& grid,
                                                        const Stored* x, int dtype) {
  RealOf<Stored> low, high;
  range_of(run, grid, x, low, high);
  const auto scale = scale_of(run, grid, low, high, dtype, grid.seed != nullptr);
  if (lane_in_team(grid) == 0 && run.end > 0) grid.scale[run.index] = scale;
  return scale;
}

template <class Stored, class Real = RealOf<Stored>>
NUQ_KERNEL run_range(const __grid_constant__ Grid<Stored> grid, const Stored* x, Real* lows,
                     Real* highs) {
  for_each_run(grid, [&](const Run& run) {
    Real low, high;
    range_of(run, grid, x, low, high);
    if (lane_in_team(grid) == 0 && run.end > 0) lows[run.index] = low, highs[run.index] = high;
  });
}

template <class Stored, class Real = RealOf<Stored>>
NUQ_KERNEL scales_from_ranges(const __grid_constant__ Grid<Stored> grid, int dtype, bool cover,
                              const Real* lows, const Real* highs) {
  for (int64_t i = thread_number(); i < grid.scale_count.value; i += thread_count()) {
    grid.scale[i] = scale_of(grid.run_number(i), grid, lows[i], highs[i], dtype, cover);
  }
}

// The bins that a block meets first, in shared memory. Most values fall into a few octaves, so few
// additions have to go to the histogram itself.
struct BinCache {
  static constexpr int kSlots = 2048, kFree = -1;

  __device__ void clear() {
    for (int slot = threadIdx.x; slot < kSlots; slot += kThreads) {
      owner[slot] = kFree, weight[slot] = 0, sum[slot] = 0;
    }
  }

  __device__ bool add(int bin, bool negative, double more_weight, double more_sum) {
    const int slot = (bin + negative * (kSlots / 2)) % kSlots;
    const int holder = atomicCAS(&owner[slot], kFree, bin);
    if (holder != kFree && holder != bin) return false;
    atomicAdd(&weight[slot], more_weight);
    atomicAdd(&sum[slot], more_sum);
    return true;
  }

  int owner[kSlots];
  double weight[kSlots], sum[kSlots];
};

template <class Stored>
NUQ_KERNEL accumulate(const __grid_constant__ Grid<Stored> grid, const Stored* x,
                      const __grid_constant__ nuq_histogram into) {
  using Real = RealOf<Stored>;
  __shared__ BinCache cache;
  cache.clear();
  __syncthreads();

  const int mantissa_bits = static_cast<int>(into.mantissa_bits);
  const auto add_to_histogram = [&](int bin, double weight, double sum) {
    atomicAdd(into.bins + 2 * bin, weight);
    atomicAdd(into.bins + 2 * bin + 1, sum);
  };
  // Half of a ReLU's outputs are zero. In one bin, they would all wait for each other.
  double zero_weight = 0;
  unsigned long long left_out = 0;
  for_each_pack(grid, [&](auto width, int64_t first, int64_t index) {
    constexpr int N = decltype(width)::kValue;
    const auto values = load<N>(x + first);
    const Real scale = divisor(grid.scale[index]);
    const double shared_weight = into.scale_weight[index];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Real value = widen(values.item[i]), scaled = value / scale;
      const double weight = shared_weight * (into.value_weight ? into.value_weight[first + i] : 1);
      if (!is_ordinary<Stored>(value)) {
        ++left_out;
      } else if (scaled == 0) {
        zero_weight += weight;
      } else {
        const int bin = bin_of(scaled, static_cast<Real>(into.pivot), mantissa_bits);
        if (!cache.add(bin, bin >> (8 + mantissa_bits), weight, weight * scaled)) {
          add_to_histogram(bin, weight, weight * scaled);
        }
      }
    }
  });

  zero_weight = warp_sum(zero_weight), left_out = warp_sum(left_out);
  if (threadIdx.x % kWarp == 0) {
    if (zero_weight != 0) add_to_histogram(512 << mantissa_bits, zero_weight, 0);
    if (left_out != 0) atomicAdd(reinterpret_cast<unsigned long long*>(into.left_out), left_out);
  }
  __syncthreads();
  for (int slot = threadIdx.x; slot < BinCache::kSlots; slot += kThreads) {
    if (cache.owner[slot] == BinCache::kFree) continue;
    add_to_histogram(cache.owner[slot], cache.weight[slot], cache.sum[slot]);
  }
}

}  // namespace nuq

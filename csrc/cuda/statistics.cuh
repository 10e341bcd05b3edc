// Kernels that measure values: ranges, and the scales that follow from them.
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

}  // namespace nuq

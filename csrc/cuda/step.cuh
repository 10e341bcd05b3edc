// The kernels of a training step. Only integers are added atomically, and every other sum has a
// fixed order, so results do not depend on the order of threads or on the device's size.
#pragma once

#include "cuda/rounding.cuh"
#include "step.h"

namespace nuq {

__device__ __forceinline__ double block_sum(double value) {
  return reduce_block(value, [](double a, double b) { return a + b; });
}

// The whole warp must call it.
__device__ __forceinline__ void count_left_out(const nuq_sample& sample, unsigned long long own) {
  own = warp_sum(own);
  if (sample.values != nullptr && threadIdx.x % kWarp == 0 && own != 0) {
    atomicAdd(reinterpret_cast<unsigned long long*>(sample.counts + 1), own);
  }
}

// Forward

// Writes the tables, and every scale that does not follow from a single run. If scales follow from
// partial ranges it runs as one block, since they need the tables.
template <class Stored, class Real = RealOf<Stored>>
NUQ_KERNEL prepare_step(const __grid_constant__ Grid<Stored> grid,
                        const __grid_constant__ nuq_step step,
                        const __grid_constant__ PartialRanges<Real> ranges) {
  const int64_t scales = grid.scale_count.value, tables = grid.table_count.value;
  if (thread_number() == 0 && step.sample.values != nullptr) step.sample.counts[0] += 1;
  for (int64_t table = thread_number(); table < tables; table += thread_count()) {
    learn_table(step, tables, grid.level_count, table);
  }
  if (step.rule == NUQ_GIVEN) {
    for (int64_t i = thread_number(); i < scales; i += thread_count()) {
      grid.scale[i] = given_scale<Real>(step, i);
    }
    return;
  }
  if (ranges.are_blocks) return;
  __syncthreads();  // The tables are written.
  Real low = 0, high = 0;
  if (scales == 1) {
    ranges.of_stripe(0, 1, threadIdx.x, kThreads, low, high);
    low = reduce_block(low, [](Real a, Real b) { return lesser(a, b); });
    high = reduce_block(high, [](Real a, Real b) { return greater(a, b); });
  }
  for (int64_t i = threadIdx.x; i < scales; i += kThreads) {
    if (scales > 1) ranges.of_stripe(i, scales, 0, 1, low, high);
    const float* levels = grid.levels_at(i * grid.run.value);
    grid.scale[i] =
        measured_scale<Real>(step, i, low, high, levels[0], levels[grid.level_count - 1]);
  }
}

// Measures each run, and with `out` rounds it too, reading it the second time from the cache.
template <class Stored, class Real = RealOf<Stored>>
NUQ_KERNEL measure_runs(const __grid_constant__ Grid<Stored> grid,
                        const __grid_constant__ nuq_step step,
                        const __grid_constant__ PartialRanges<Real> ranges, const Stored* x,
                        Stored* out) {
  __shared__ typename Search<Stored>::Memory memory;
  const Search<Stored> search(grid, memory, out != nullptr);
  const bool writes_scales = step.rule != NUQ_GIVEN && ranges.are_blocks;
  const int shift = __ffs(grid.team) - 1;
  int64_t number = thread_number() >> shift;
  unsigned long long left_out = 0;
  for_each_run(grid, [&](const Run& run) {
    Real low, high, scale = 0;
    left_out += range_of(run, grid, x, low, high);
    if (writes_scales) {
      const float* levels = grid.levels_at(run.begin);
      scale =
          measured_scale<Real>(step, run.index, low, high, levels[0], levels[grid.level_count - 1]);
    } else if (out != nullptr) {
      scale = grid.scale[run.index];
    }
    if (lane_in_team(grid) == 0 && run.end > 0) {
      ranges.low[number] = low, ranges.high[number] = high;
      if (writes_scales) grid.scale[run.index] = scale;
    }
    number += thread_count() >> shift;
    if (out == nullptr) return;
    for_each_pack_of(run, grid, [&](auto width, int64_t first) {
      round_pack<decltype(width)::kValue>(search, x, first, scale, out);
    });
  });
  count_left_out(step.sample, left_out);
}

template <class Stored, class Real = RealOf<Stored>>
NUQ_KERNEL measure_columns(const __grid_constant__ nuq_sample sample,
                           const __grid_constant__ PartialRanges<Real> ranges, const Stored* x) {
  constexpr int kLines = PartialRanges<Real>::kSlabLines;
  unsigned long long left_out = 0;
  for (int64_t i = thread_number(); i < ranges.count; i += thread_count()) {
    const int64_t first = i / ranges.columns * kLines, column = i % ranges.columns;
    Real low = INFINITY, high = -INFINITY;
    for (int64_t line = first; line < lesser(first + kLines, ranges.lines); ++line) {
      const Real value = widen(x[line * ranges.columns + column]);
      if (is_ordinary<Stored>(value)) {
        low = lesser(value, low), high = greater(value, high);
      } else {
        ++left_out;
      }
    }
    ranges.low[i] = low + 0, ranges.high[i] = high + 0;
  }
  count_left_out(sample, left_out);
}

// A warp for each row of the sample.
template <class Stored, class Real = RealOf<Stored>>
NUQ_KERNEL record_sample(const __grid_constant__ nuq_grid grid,
                         const __grid_constant__ nuq_sample sample,
                         const __grid_constant__ PartialRanges<Real> ranges, const Stored* x) {
  const int lane = threadIdx.x % kWarp;
  for (int64_t row = thread_number() / kWarp; row < sample.rows; row += thread_count() / kWarp) {
    Real low, high;
    ranges.of_stripe(row, sample.rows, lane, kWarp, low, high);
    low = reduce_lanes(low, kWarp, [](Real a, Real b) { return lesser(a, b); });
    high = reduce_lanes(high, kWarp, [](Real a, Real b) { return greater(a, b); });
    record_row(grid, sample, x, ranges, row, low, high, lane, kWarp);
  }
}

// Backward

// Masks the gradient, and writes for each run that of the logarithm of its scale.
template <class Stored>
NUQ_KERNEL sum_runs(const __grid_constant__ Grid<Stored> grid, const Stored* x,
                    const Stored* gradient, Stored* out, double* sums) {
  using Real = RealOf<Stored>;
  __shared__ typename Search<Stored>::Memory memory;
  const Search<Stored> search(grid, memory);
  const int shift = __ffs(grid.team) - 1;
  int64_t number = thread_number() >> shift;
  for_each_run(grid, [&](const Run& run) {
    const GradientLimits<Real> limits(grid.levels_at(run.begin), grid.level_count);
    const Real scale = grid.scale[run.index];
    Real sum = 0;
    // Value by value, the order of the sum does not depend on the tensors' alignment.
    for (int64_t i = run.begin + lane_in_team(grid); i < run.end; i += grid.team) {
      Real scaled[1] = {widen(x[i]) / divisor(scale)}, level[1];
      int code[1];
      search.choose(i, scaled, code, level);
      const bool is_clipped = limits.clip(scaled[0]);
      sum += scale_term<Real>(widen(gradient[i]), level[0], scaled[0], is_clipped);
      out[i] = is_clipped ? Stored{} : gradient[i];
    }
    sum = reduce_lanes(sum, grid.team, [](Real a, Real b) { return a + b; });
    if (lane_in_team(grid) == 0 && run.end > 0) sums[number] = double{sum} * scale;
    number += thread_count() >> shift;
  });
}

// A block for each of the TableParts. Each thread adds into a column of its own, which holds
// kWindow levels, so a longer table takes several passes.
template <class Stored>
NUQ_KERNEL sum_levels(const __grid_constant__ Grid<Stored> grid,
                      const __grid_constant__ TableParts parts, const Stored* x,
                      const Stored* gradient, double* sums) {
  using Real = RealOf<Stored>;
  constexpr int kWindow = 16;
  __shared__ typename Search<Stored>::Memory memory;
  __shared__ Real columns[kWindow][kThreads];
  const Search<Stored> search(grid, memory);
  for (int64_t part = blockIdx.x; part < parts.count; part += gridDim.x) {
    const int64_t table = part / parts.each, first = part % parts.each * TableParts::kSize;
    const int64_t last = lesser(first + TableParts::kSize, parts.length);
    for (int lowest = 0; lowest < grid.level_count; lowest += kWindow) {
      for (int row = 0; row < kWindow; ++row) columns[row][threadIdx.x] = 0;
      for (int64_t k = first + threadIdx.x; k < last; k += kThreads) {
        const int64_t i = parts.values.at(table, k);
        const Real scale = grid.scale[grid.run_at(i).index];
        Real scaled[1] = {widen(x[i]) / divisor(scale)}, level[1];
        int code[1];
        search.choose(i, scaled, code, level);
        const int row = code[0] - lowest;
        if (row >= 0 && row < kWindow) columns[row][threadIdx.x] += widen(gradient[i]) * scale;
      }
      __syncthreads();  // The columns are complete.
      const int row = threadIdx.x / kWindow;
      static_assert(kWindow * kWindow == kThreads);
      double sum = 0;
      for (int i = threadIdx.x % kWindow; i < kThreads; i += kWindow) sum += columns[row][i];
      sum = reduce_lanes(sum, kWindow, [](double a, double b) { return a + b; });
      if (threadIdx.x % kWindow == 0 && lowest + row < grid.level_count) {
        sums[part * grid.level_count + lowest + row] = sum;
      }
      __syncthreads();  // The columns have been read.
    }
  }
}

// Where a gain has more runs than this, blocks first add up parts of as many, each into its first.
constexpr int64_t kRunsInPart = 16 * kThreads;

static NUQ_KERNEL sum_parts(double* run_sums, int64_t runs, int64_t gains) {
  const int64_t span = kRunsInPart * gains;
  for (int64_t part = blockIdx.x; part < ceil_div(runs, span) * gains; part += gridDim.x) {
    const int64_t first = part / gains * span + part % gains, end = lesser(first + span, runs);
    double total = 0;
    for (int64_t run = first + threadIdx.x * gains; run < end; run += kThreads * gains) {
      total += run_sums[run];
    }
    total = block_sum(total);
    if (threadIdx.x == 0) run_sums[first] = total;
  }
}

// Of a gain's runs, those that are `apart` hold its sums.
template <class Stored>
NUQ_KERNEL finish_gradients(const __grid_constant__ Grid<Stored> grid,
                            const __grid_constant__ nuq_backward job,
                            const __grid_constant__ TableParts parts, const double* run_sums,
                            int64_t apart, const double* level_sums) {
  __shared__ double of_levels[kMaxLevels];
  const int64_t gains = job.of_gain ? job.gain_count : 0, scales = grid.scale_count.value;
  const int capacity = grid.level_count;
  const auto write_gain = [&](int64_t gain, double total, double size) {
    const float* levels = grid.levels_at(grid.run_number(gain).begin);
    job.of_gain[gain] = gain_gradient(total, size, levels, capacity, job.values_each);
  };
  if (gains == grid.runs) {
    for (int64_t gain = thread_number(); gain < gains; gain += thread_count()) {
      write_gain(gain, run_sums[gain], fabs(double{grid.scale[gain]}));
    }
  } else {
    for (int64_t gain = blockIdx.x; gain < gains; gain += gridDim.x) {
      double total = 0, size = 0;
      const int64_t first = gain + threadIdx.x * gains, step = kThreads * gains;
      for (int64_t run = gain + threadIdx.x * gains * apart; run < grid.runs; run += step * apart) {
        total += run_sums[run];
      }
      for (int64_t i = first; i < scales; i += step) size += fabs(double{grid.scale[i]});
      total = block_sum(total), size = block_sum(size);
      if (threadIdx.x == 0) write_gain(gain, total, size / static_cast<double>(scales / gains));
    }
  }
  const int64_t tables = job.of_gaps ? grid.table_count.value : 0;
  for (int64_t table = blockIdx.x; table < tables; table += gridDim.x) {
    double sum = 0;
    for (int64_t part = 0; static_cast<int>(threadIdx.x) < capacity && part < parts.each; ++part) {
      sum += level_sums[(table * parts.each + part) * capacity + threadIdx.x];
    }
    of_levels[threadIdx.x] = sum;
    __syncthreads();  // Every level has its sum.
    if (threadIdx.x == 0) {
      gap_gradients(of_levels, grid.levels + (tables + table) * capacity, capacity,
                    job.of_gaps + table * (capacity - 1));
    }
    __syncthreads();  // The sums have been read.
  }
}

}  // namespace nuq

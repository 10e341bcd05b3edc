// The C interface of a training step, and the order of its passes.
#include "step.h"

#include <atomic>

#include "cpu/dispatch.h"

namespace nuq {
namespace {

// The fastest searches need a table without repeats.
nuq_grid without_padding(nuq_grid grid) {
  if (grid.table_count == 1) {
    grid.level_count = distinct_levels(grid.levels, static_cast<int>(grid.level_count));
  }
  return grid;
}

template <class Stored>
int forward(const Kernels& kernels, const nuq_grid& grid, const nuq_step& step, const void* x,
            void* out) {
  using Real = RealOf<Stored>;
  const nuq_sample& sample = step.sample;
  const PartialRanges<Real> ranges(grid, step.scratch);
  Real* const scale = static_cast<Real*>(grid.scale);
  const bool is_given = step.rule == NUQ_GIVEN, measures = !is_given || sample.values;
  const bool in_one_pass = measures && !ranges.by_columns && (is_given || ranges.are_blocks);

  int status = NUQ_OK;
  if (is_given) {
    status |= parallel(grid.scale_count, kTile, [&](int64_t first, int64_t last) {
      for (int64_t i = first; i < last; ++i) scale[i] = given_scale<Real>(step, i);
    });
  }
  std::atomic<int64_t> left_out{0};
  if (measures && ranges.by_columns) {
    const int64_t grain = ceil_div(kGrain, ranges.columns * ranges.kSlabLines);
    status |= parallel(ranges.count / ranges.columns, grain, [&](int64_t first, int64_t last) {
      left_out += kernels.measure_columns(grid, first, last, step, x);
    });
  } else if (measures) {
    status |= parallel_runs(grid, [&](int64_t first, int64_t last) {
      left_out += kernels.measure_runs(grid, first, last, step, x, in_one_pass ? out : nullptr);
    });
  }
  Real low, high;
  for (int64_t i = 0; !is_given && !ranges.are_blocks && i < grid.scale_count; ++i) {
    const float* levels = levels_of_run(grid, i);
    ranges.of_stripe(i, grid.scale_count, 0, 1, low, high);
    scale[i] = measured_scale<Real>(step, i, low, high, levels[0], levels[grid.level_count - 1]);
  }
  if (out != nullptr && !in_one_pass) {
    status |= parallel_values(grid.size, [&](int64_t begin, int64_t end) {
      kernels.fake_quantize(grid, begin, end, x, out);
    });
  }
  if (sample.values == nullptr || status != NUQ_OK) return status;
  sample.counts[0] += 1, sample.counts[1] += left_out;
  return parallel(sample.rows, ceil_div(4 * kTile, sample.width), [&](int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) {
      Real least, most;
      ranges.of_stripe(row, sample.rows, 0, 1, least, most);
      record_row(grid, sample, static_cast<const Stored*>(x), ranges, row, least, most, 0, 1);
    }
  });
}

template <class Real>
void finish_gains(const nuq_grid& grid, const nuq_backward& job, const double* sums) {
  const Real* scale = static_cast<const Real*>(grid.scale);
  const int64_t gains = job.gain_count, runs = run_count(grid);
  for (int64_t gain = 0; gain < gains; ++gain) {
    double total = 0, size = 0;
    for (int64_t run = gain; run < runs; run += gains) total += sums[run];
    for (int64_t i = gain; i < grid.scale_count; i += gains) size += fabs(double{scale[i]});
    job.of_gain[gain] = gain_gradient(total, size / static_cast<double>(grid.scale_count / gains),
                                      levels_of_run(grid, gain), static_cast<int>(grid.level_count),
                                      job.values_each);
  }
}

}  // namespace
}  // namespace nuq

using namespace nuq;

int nuq_step_forward(const nuq_target* on, const nuq_grid* grid, const nuq_step* step,
                     const void* x, void* out) {
  const Kernels* kernels = kernels_on(on);
  if (!kernels || !is_step(grid, step, x)) return NUQ_BAD_ARGUMENT;
  if (!are_sorted(*grid, step->fitted_levels, true)) return NUQ_BAD_LEVELS;
  for (int64_t table = 0; table < grid->table_count; ++table) {
    learn_table(*step, grid->table_count, static_cast<int>(grid->level_count), table);
  }
  int status = NUQ_BAD_ARGUMENT;
  with_dtype(grid->dtype, [&](auto stored) {
    status = forward<decltype(stored)>(*kernels, without_padding(*grid), *step, x, out);
  });
  return status;
}

int nuq_step_backward(const nuq_target* on, const nuq_grid* padded, const nuq_backward* job) {
  const Kernels* kernels = kernels_on(on);
  if (!kernels || !is_backward(padded, job)) return NUQ_BAD_ARGUMENT;
  if (!are_sorted(*padded, padded->levels, true)) return NUQ_BAD_LEVELS;
  const nuq_grid grid = without_padding(*padded);
  double* sums = job->scratch;
  int status = NUQ_OK;
  if (job->of_x != nullptr) {
    status |= parallel_values(grid.size, [&](int64_t begin, int64_t end) {
      kernels->mask_gradient(grid, begin, end, job->x, job->gradient, job->of_x);
    });
  }
  if (job->of_gain != nullptr) {
    status |= parallel_runs(grid, [&](int64_t first, int64_t last) {
      kernels->sum_runs(grid, first, last, *job, sums);
    });
    with_real(grid.dtype, [&](auto real) { finish_gains<decltype(real)>(grid, *job, sums); });
    sums += run_count(grid);
  }
  if (job->of_gaps == nullptr) return status;
  const TableParts parts(grid);
  const int capacity = static_cast<int>(padded->level_count);
  const int64_t grain = ceil_div(kGrain, lesser(parts.length, parts.kSize));
  status |= parallel(parts.count, grain, [&](int64_t first, int64_t last) {
    for (int64_t part = first; part < last; ++part) {
      double own[kMaxLevels] = {};  // Neighbouring parts would share cache lines.
      kernels->sum_levels(grid, part, *job, own);
      memcpy(sums + part * capacity, own, capacity * sizeof(double));
    }
  });
  for (int64_t table = 0; table < grid.table_count; ++table) {
    double* total = sums + table * parts.each * capacity;
    for (int64_t i = capacity; i < parts.each * capacity; ++i) total[i % capacity] += total[i];
    gap_gradients(total, grid.levels + (grid.table_count + table) * capacity, capacity,
                  job->of_gaps + table * (capacity - 1));
  }
  return status;
}

// The parts of a training step that concern one table, one scale or one row of the sample.
// nuq_observers/_kernels/reference_step.py defines them.
#pragma once

#include "grid.h"

namespace nuq {

// Items cut into runs, which are dealt out to `count` stripes in turn. A channel is a stripe.
struct Stripes {
  NUQ_MEMBER int64_t length(int64_t stripe) const {
    const int64_t rounds = size / (run * count), rest = size - (rounds * count + stripe) * run;
    return rounds * run + greater<int64_t>(lesser(rest, run), 0);
  }

  NUQ_MEMBER int64_t at(int64_t stripe, int64_t k) const {
    return count == 1 ? k : (k / run * count + stripe) * run + k % run;
  }

  int64_t size, run, count;
};

// Where a step keeps partial ranges: one for each run, or for each column of a slab of lines if
// the channels' runs are too short for vectors.
template <class Real>
struct PartialRanges {
  static constexpr int kShortestRun = 16, kSlabLines = 64;

  PartialRanges(const nuq_grid& grid, void* scratch)
      : are_blocks(grid.scale_count == run_count(grid)),
        by_columns(!are_blocks && grid.scale_count > 1 && grid.run < kShortestRun),
        columns(grid.scale_count * grid.run),
        lines(grid.size / columns),
        count(by_columns ? ceil_div(lines, kSlabLines) * columns : run_count(grid)),
        span(by_columns ? grid.run : 1),
        low(static_cast<Real*>(scratch)),
        high(low ? low + count : nullptr) {}

  // The range of every `step`th partial range of a stripe, from the `first` on.
  NUQ_MEMBER void of_stripe(int64_t stripe, int64_t stripe_count, int first, int step, Real& least,
                            Real& most) const {
    const Stripes stripes{count, span, stripe_count};
    least = INFINITY, most = -INFINITY;
    for (int64_t k = first, length = stripes.length(stripe); k < length; k += step) {
      const int64_t i = span == 1 ? k * stripe_count + stripe : stripes.at(stripe, k);
      least = lesser(low[i], least), most = greater(high[i], most);
    }
  }

  bool are_blocks, by_columns;
  int64_t columns, lines, count, span;
  Real *low, *high;
};

// Levels and scales

constexpr float kMostGrowth = 4;

// Writes the table that `fitted` becomes, and how fast each gap's logarithm moves the levels on its
// far side. Without `log_gaps`, or if two levels would meet, the table stays as it is.
NUQ_INLINE void learn_table(const float* fitted, const float* log_gaps, int capacity, float* levels,
                            float* slopes) {
  if (log_gaps != nullptr) {
    const int count = distinct_levels(fitted, capacity);
    const auto growth = [&](int j) -> double {
      return greater(-kMostGrowth, lesser(kMostGrowth, log_gaps[j]));
    };
    const auto gap = [&](int j) { return double{fitted[j + 1]} - fitted[j]; };
    int anchor = 0;
    for (int i = 1; i < count; ++i) anchor = fabsf(fitted[i]) < fabsf(fitted[anchor]) ? i : anchor;
    double shift = 0, anchor_shift = 0;
    for (int j = 0; j < anchor; ++j) anchor_shift += gap(j) * expm1(growth(j));
    bool sorted = true;
    for (int i = 0; i < capacity; ++i) {
      levels[i] = static_cast<float>(fitted[i] + (shift - anchor_shift));
      sorted &= fabsf(levels[i]) < INFINITY && (i == 0 || i >= count || levels[i - 1] < levels[i]);
      slopes[i] = 0;
      if (i + 1 >= count) continue;
      const double added = gap(i) * expm1(growth(i));
      shift += added;
      if (fabsf(log_gaps[i]) > kMostGrowth) continue;
      slopes[i] = static_cast<float>(i < anchor ? -(gap(i) + added) : gap(i) + added);
    }
    if (sorted) return;
  }
  for (int i = 0; i < capacity; ++i) levels[i] = fitted[i], slopes[i] = 0;
}

NUQ_INLINE void learn_table(const nuq_step& step, int64_t tables, int capacity, int64_t table) {
  float* levels = step.tables + table * capacity;
  const float* log_gaps = step.log_gaps ? step.log_gaps + table * (capacity - 1) : nullptr;
  learn_table(step.fitted_levels + table * capacity, log_gaps, capacity, levels,
              levels + tables * capacity);
}

template <class Real>
NUQ_INLINE Real round_signed_scale(Real scale, int64_t dtype) {
  Real size = scale < 0 ? -scale : scale;
  if (dtype == NUQ_BFLOAT16) size = round_scale<BFloat16>(size, false);
  if (dtype == NUQ_FLOAT16) size = round_scale<Half>(size, false);
  return scale != scale ? scale : copysign(lesser(size, Format<Real>::kLargest), scale);
}

template <class Real>
NUQ_INLINE Real given_scale(const nuq_step& step, int64_t i) {
  Real scale = static_cast<const Real*>(step.fitted_scale)[i];
  if (step.log_gain != nullptr) {
    scale *= static_cast<Real>(exp(double{step.log_gain[step.gain_count == 1 ? 0 : i]}));
  }
  return round_signed_scale(scale, step.scale_dtype);
}

template <class Real>
NUQ_INLINE Real followed_scale(Real fitted, Real before, Real low, Real high, Real extent,
                               int64_t dtype) {
  const Real absmax = greater<Real>(greater(-low, high), 0);
  const Real ratio = absmax / (before > 0 ? before : extent);
  return round_signed_scale((before > 0 ? fitted : 1) * ratio, dtype);
}

// Scale `i`, by any rule but NUQ_GIVEN, for values from `low` to `high`.
template <class Real>
NUQ_INLINE Real measured_scale(const nuq_step& step, int64_t i, Real low, Real high, Real bottom,
                               Real top) {
  if (step.rule != NUQ_FOLLOW) {
    return scale_from_range(low, high, bottom, top, static_cast<int>(step.scale_dtype),
                            step.rule == NUQ_COVER);
  }
  return followed_scale(static_cast<const Real*>(step.fitted_scale)[i],
                        static_cast<const Real*>(step.fitted_absmax)[i], low, high,
                        greater(-bottom, top), step.scale_dtype);
}

// The sample

// The `j`th of `wanted` picks among `length` items: one from each of as many equal cells.
NUQ_INLINE int64_t pick(int64_t j, int64_t wanted, int64_t length, int64_t batch, int64_t row) {
  if (length <= wanted) return j;
  const int64_t begin = j * length / wanted, end = (j + 1) * length / wanted;
  const uint32_t bits =
      random_bits(batch * 0x9e3779b1, static_cast<uint32_t>(row), static_cast<uint32_t>(j));
  return begin + (bits * (end - begin) >> 24);
}

// Writes this lane's share of one row of the latest batch. Its stripe spans `low` to `high`.
template <class Stored, class Real>
NUQ_INLINE void record_row(const nuq_grid& grid, const nuq_sample& sample, const Stored* x,
                           const PartialRanges<Real>& ranges, int64_t row, Real low, Real high,
                           int lane, int lanes) {
  const int64_t batch = sample.counts[0] - 1;
  float* to = sample.values +
              (batch % sample.slots * sample.rows + row) * (NUQ_SAMPLE_HEADER + sample.width);
  const Stripes stripes{grid.size, grid.run, sample.rows};
  const int64_t runs = ranges.count;
  int64_t begin = 0, length = stripes.length(row);
  Real own_low = low, own_high = high, share = 1;
  if (sample.of_groups) length = 0;
  if (sample.of_groups && row < runs) {
    const int64_t run = pick(row, sample.rows, runs, batch, sample.rows);
    begin = run_begin(grid, run), length = lesser(grid.run, grid.row - begin % grid.row);
    own_low = ranges.low[run], own_high = ranges.high[run];
    share = greater<float>(static_cast<float>(runs) / static_cast<float>(sample.rows), 1);
  }
  if (lane == 0) {
    const bool is_reused = batch >= sample.slots;  // Its range must not be lost.
    to[0] = lesser<float>(static_cast<float>(low), is_reused ? to[0] : INFINITY);
    to[1] = greater<float>(static_cast<float>(high), is_reused ? to[1] : -INFINITY);
    to[2] = static_cast<float>(own_low), to[3] = static_cast<float>(own_high);
    to[4] = static_cast<float>(length), to[5] = static_cast<float>(share);
  }
  for (int64_t j = lane; j < sample.width; j += lanes) {
    float value = -Format<float>::kLargest;
    if (j < length) {
      const int64_t k = pick(j, sample.width, length, batch, row);
      const Real found = widen(x[sample.of_groups ? begin + k : stripes.at(row, k)]);
      if (is_ordinary<Stored>(found)) value = static_cast<float>(found);
    }
    to[NUQ_SAMPLE_HEADER + j] = value;
  }
}

// Gradients

// A value's share in the gradient of its scale, as in LSQ.
template <class Real>
NUQ_INLINE Real scale_term(Real gradient, Real level, Real scaled, bool is_clipped) {
  return gradient * (is_clipped || scaled != scaled ? level : level - scaled);
}

// Sums over the values of one table are taken in parts, whose size does not depend on the device.
struct TableParts {
  static constexpr int64_t kSize = 16384;

  explicit TableParts(const nuq_grid& grid)
      : values{grid.size, grid.table_run, grid.table_count},
        length(grid.size / grid.table_count),
        each(ceil_div(length, kSize)),
        count(each * grid.table_count) {}

  Stripes values;
  int64_t length, each, count;
};

// The gradient of a gain, from `total`, which is that of its logarithm. It is scaled as in LSQ.
// `scale_size` is the mean magnitude of the scales that the gain multiplies.
NUQ_INLINE float gain_gradient(double total, double scale_size, const float* levels, int capacity,
                               double values_each) {
  const int count = distinct_levels(levels, capacity);
  int positive = 0;
  for (int i = 0; i < count; ++i) positive += levels[i] > 0;
  const double step = scale_size * (positive ? double{levels[count - 1]} / positive : 1);
  const double factor = 1 / (step * step * sqrt(values_each * greater(positive, 1)));
  return static_cast<float>(factor < INFINITY ? total * factor : 0);
}

// The gradients of one table's gaps, from those of its levels.
NUQ_INLINE void gap_gradients(const double* of_levels, const float* slopes, int capacity,
                              float* of_gaps) {
  double below = 0, above = 0;
  for (int j = 0; j < capacity - 1; ++j) {
    below += of_levels[j];
    of_gaps[j] = slopes[j] < 0 ? static_cast<float>(slopes[j] * below) : 0;
  }
  for (int j = capacity - 2; j >= 0; --j) {
    above += of_levels[j + 1];
    if (slopes[j] > 0) of_gaps[j] = static_cast<float>(slopes[j] * above);
  }
}

// Checks

static inline bool is_step(const nuq_grid* grid, const nuq_step* step, const void* x) {
  if (!is_grid_with_levels(grid, step, x)) return false;
  const nuq_sample& sample = step->sample;
  const bool measures = step->rule != NUQ_GIVEN || sample.values;
  const PartialRanges<float> ranges(*grid, nullptr);
  return step->rule >= NUQ_GIVEN && step->rule <= NUQ_COVER && step->fitted_levels &&
         step->tables == grid->levels && (step->rule > NUQ_FOLLOW || step->fitted_scale) &&
         (step->rule != NUQ_FOLLOW || step->fitted_absmax) &&
         (!step->log_gain || step->gain_count == 1 || step->gain_count == grid->scale_count) &&
         (ranges.are_blocks || grid->scale_count == 1 || grid->row == grid->run) &&
         (!measures || (step->scratch && step->scratch_size >= 2 * ranges.count)) &&
         (!sample.values ||
          (sample.counts && sample.slots > 0 && sample.rows > 0 && sample.width > 0 &&
           (sample.of_groups ? ranges.are_blocks
                             : grid->row == grid->run || grid->row == grid->size)));
}

static inline bool is_backward(const nuq_grid* grid, const nuq_backward* job) {
  if (!is_grid_with_levels(grid, job) || !job->x || !job->gradient) return false;
  const int64_t needed = (job->of_gain ? run_count(*grid) : 0) +
                         (job->of_gaps ? TableParts(*grid).count * grid->level_count : 0);
  return (!job->of_gain ||
          (job->of_x && (job->gain_count == 1 || job->gain_count == grid->scale_count))) &&
         (needed == 0 || (job->scratch && job->scratch_size >= needed));
}

}  // namespace nuq

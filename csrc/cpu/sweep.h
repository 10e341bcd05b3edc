// GPTQ's loop over columns. Reference.sweep says what it computes.
//
// Each code waits for the one before it, so the lanes of a vector hold different rows.
#pragma once

#include "cpu/table.h"

namespace nuq::NUQ_ISA {

constexpr int kPanel = 128;  // Columns that are transposed at a time.

// The `rows` from `start` share their table and their coupling.
template <int kDepth>
void sweep_panel(const nuq_sweep& job, const Table<float, kDepth>& table, int64_t start, int rows,
                 int64_t left) {
  using V = Reals<float>;
  const int64_t columns = job.columns, corner = start * columns + left;
  const int width = static_cast<int>(lesser<int64_t>(kPanel, columns - left));
  const float* coupling = job.coupling + (start / job.rows_each * columns + left) * columns + left;
  V target[kPanel], change[kPanel], scale[kPanel];
  Indices<float> codes[kPanel];

  for (int lane = 0; lane < Lanes<float>::kCount; ++lane) {
    const int64_t at = corner + lesser(lane, rows - 1) * columns;
    for (int j = 0; j < width; ++j) {
      target[j][lane] = job.target[at + j];
      change[j][lane] = job.change[at + j];
      scale[j][lane] = job.scale[at + j];
    }
  }
  for (int j = 0; j < width; ++j) {
    const Choice<float> choice = table.nearest(target[j] / divisor(scale[j]));
    const V moved = change[j] -= choice.level * scale[j];
    const float* pull = coupling + j * columns;
    codes[j] = choice.code;
    for (int k = j + 1; k < width; ++k) target[k] += moved * pull[k];
  }
  for (int lane = 0; lane < rows; ++lane) {
    const int64_t at = corner + lane * columns;
    for (int j = 0; j < width; ++j) {
      job.codes[at + j] = static_cast<uint8_t>(codes[j][lane]);
      job.change[at + j] = change[j][lane];
      for (int64_t k = width; k < columns - left; ++k)
        job.target[at + k] += change[j][lane] * coupling[j * columns + k];
    }
  }
}

inline void sweep_rows(const nuq_sweep& job, int64_t first, int64_t end) {
  with_depth(job.level_count, [&](auto depth) {
    Table<float, depth> table;
    const int most = job.table_count > 1 ? 1 : Lanes<float>::kCount;
    for (int64_t start = first, rows = 0; start < end; start += rows) {
      if (start == first || job.table_count > 1) {
        const float* levels = job.levels + start % job.table_count * job.level_count;
        table.prepare_search(levels, static_cast<int>(job.level_count), false);
      }
      rows = lesser<int64_t>(most, lesser(end - start, job.rows_each - start % job.rows_each));
      for (int64_t left = 0; left < job.columns; left += kPanel)
        sweep_panel<depth>(job, table, start, static_cast<int>(rows), left);
    }
  });
}

}  // namespace nuq::NUQ_ISA

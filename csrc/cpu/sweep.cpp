// The column loop of error feedback. Reference.sweep says what it computes.
#include "cpu/sweep.h"

#include "element.h"

namespace nuq {

void sweep_rows(const nuq_sweep& job, int64_t first, int64_t end) {
  // Each code waits for the one before it, so a few rows advance together.
  constexpr int kRows = 4;
  const int count = static_cast<int>(job.level_count), top = 1 << (bits_for(count) - 1);
  const int64_t columns = job.columns;
  float thresholds[kRows][kMaxLevels];
  const float* levels[kRows] = {};

  for (int64_t start = first; start < end; start += kRows) {
    const int rows = static_cast<int>(lesser<int64_t>(kRows, end - start));
    for (int r = 0; r < rows; ++r) {
      const float* own = job.levels + (start + r) % job.table_count * count;
      if (own == levels[r]) continue;
      levels[r] = own;
      const int central = central_level(own, count);
      for (int i = 0; i < 2 * top; ++i)
        thresholds[r][i] = threshold<float>(own, count, central, false, i);
    }
    for (int64_t j = 0; j < columns; ++j) {
      for (int r = 0; r < rows; ++r) {
        const int64_t at = (start + r) * columns;
        float* __restrict target = job.target + at;
        const float scale = job.scale[at + j], scaled = target[j] / divisor(scale);
        int code = 0;
        for (int step = top; step > 0; step /= 2)
          code += step * (scaled > thresholds[r][code + step - 1]);
        job.codes[at + j] = static_cast<uint8_t>(code);
        const float change = job.change[at + j] -= levels[r][code] * scale;
        if (change == 0) continue;
        const float* __restrict coupling =
            job.coupling + ((start + r) / job.rows_each * columns + j) * columns;
        for (int64_t k = j + 1; k < columns; ++k) target[k] += change * coupling[k];
      }
    }
  }
}

}  // namespace nuq

// Picks the instruction set, and divides work among threads.
#pragma once

#include "cpu/kernels.h"

namespace nuq {

// With less than this for each thread, waking them costs more than it saves.
constexpr int64_t kGrain = 16 * kTile;

extern nuq_parallel_for thread_pool;

// Null if this processor lacks the target's instruction set.
const Kernels* kernels_on(const nuq_target* on);

template <class Body>
int parallel(int64_t count, int64_t grain, Body body) {
  if (thread_pool == nullptr || count <= grain) {
    body(0, count);
    return NUQ_OK;
  }
  const auto call = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<Body*>(context))(begin, end);
  };
  return thread_pool(0, count, grain, call, &body) == 0 ? NUQ_OK : NUQ_NO_MEMORY;
}

// Calls body(begin, end) on ranges of values that start at multiples of kTile.
template <class Body>
int parallel_values(int64_t size, Body body) {
  return parallel(ceil_div(size, kTile), kGrain / kTile, [&](int64_t first, int64_t last) {
    body(first * kTile, lesser(last * kTile, size));
  });
}

template <class Body>
int parallel_runs(const nuq_grid& grid, Body body) {
  return parallel(run_count(grid), ceil_div(kGrain, grid.run), body);
}

// Whether each table is finite and increasing. With `padded`, its last level may repeat.
inline bool are_sorted(const nuq_grid& grid, const float* tables, bool padded) {
  const int capacity = static_cast<int>(grid.level_count);
  for (int64_t table = 0; table < grid.table_count; ++table) {
    const float* levels = tables + table * capacity;
    if (!isfinite(levels[0]) || !isfinite(levels[capacity - 1])) return false;
    for (int i = 1, count = padded ? distinct_levels(levels, capacity) : capacity; i < count; ++i) {
      if (!(levels[i - 1] < levels[i])) return false;
    }
  }
  return true;
}

}  // namespace nuq

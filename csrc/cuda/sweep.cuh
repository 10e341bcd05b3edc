// GPTQ's column loop. Reference.sweep says what it computes.
#pragma once

#include "cuda/walk.cuh"

namespace nuq {

// A table's thresholds, dealt out to the lanes of a warp, so that a ballot is the whole search.
class WarpThresholds {
 public:
  __device__ __forceinline__ WarpThresholds(const float* levels, int count) : count_(count) {
    const int central = central_level(levels, count), lane = threadIdx.x % kWarp;
#pragma unroll
    for (int k = 0; k < kEach; ++k)
      own_[k] = threshold<float>(levels, count, central, false, k * kWarp + lane);
  }

  // The whole warp must call it, with one value.
  __device__ __forceinline__ int code_of(float scaled) const {
    int code = __popc(__ballot_sync(kWholeWarp, scaled > own_[0]));
    if (count_ <= kWarp) return code;
#pragma unroll
    for (int k = 1; k < kEach; ++k) code += __popc(__ballot_sync(kWholeWarp, scaled > own_[k]));
    return code;
  }

 private:
  static constexpr int kEach = kMaxLevels / kWarp;
  float own_[kEach];
  int count_;
};

// A warp takes a row, 32 columns at a time, and each lane one of them. A target gets the changes of
// the columns before it in their order, as in the reference. All rows read one coupling, which
// therefore stays in the cache.
static NUQ_KERNEL sweep(const __grid_constant__ nuq_sweep job) {
  const int lane = threadIdx.x % kWarp;
  const int64_t columns = job.columns;
  for (int64_t row = thread_number() / kWarp; row < job.rows; row += thread_count() / kWarp) {
    const float* levels = job.levels + row % job.table_count * job.level_count;
    const WarpThresholds thresholds(levels, static_cast<int>(job.level_count));
    float* const changes = job.change + row * columns;
    for (int64_t first = 0; first < columns; first += kWarp) {
      const int count = static_cast<int>(lesser<int64_t>(kWarp, columns - first));
      // Spare lanes repeat the last column, and write nothing.
      const int64_t column = first + lesser(lane, count - 1), at = row * columns + column;
      const float* coupling = job.coupling + row / job.rows_each * columns * columns + column;
      const float scale = job.scale[at], base = changes[column];
      float target = job.target[at], own_change = 0;
      int own_code = 0;
      for (int64_t j = 0; j < first; ++j, coupling += columns) target += changes[j] * *coupling;
#pragma unroll 1
      for (int j = 0; j < count; ++j, coupling += columns) {
        const float pull = *coupling;
        const int code = thresholds.code_of(__shfl_sync(kWholeWarp, target / divisor(scale), j));
        const float change = __shfl_sync(kWholeWarp, base - levels[code] * scale, j);
        if (lane == j) own_code = code, own_change = change;
        if (lane > j) target += change * pull;
      }
      if (lane < count)
        job.codes[at] = static_cast<uint8_t>(own_code), changes[column] = own_change;
      __syncwarp();  // The changes are written.
    }
  }
}

}  // namespace nuq

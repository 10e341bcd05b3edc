// Rounds values to packed codes in one pass, which also checks them and can compute their scales.
#pragma once

#include "cuda/codes.cuh"
#include "cuda/search.cuh"
#include "cuda/statistics.cuh"

namespace nuq {

// Eight codes fill whole bytes at any width, so no two threads write to one byte.
constexpr int kOctet = 8;

template <class Stored>
class Packer {
  using Real = RealOf<Stored>;

 public:
  __device__ Packer(const Grid<Stored>& grid, const Search<Stored>& search, const Stored* x,
                    const nuq_packing& job)
      : grid_(grid), search_(search), x_(x), job_(job), limit_(static_cast<Real>(job.limit)) {}

  // Packs the octet from `first` on. Up to `end` its values have the given scale.
  __device__ __forceinline__ void pack(int64_t first, int64_t end, Real scale) {
    constexpr int N = kPackSize<Stored>;
    const int count = static_cast<int>(lesser<int64_t>(kOctet, grid_.size - first));
    uint64_t word = 0;
    if (grid_.uses_packs && first + kOctet <= end) {
#pragma unroll
      for (int i = 0; i < kOctet; i += N) word |= codes<N>(first + i, scale) << 8 * i;
    } else {
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        const Real own = first + i < end ? scale : grid_.scale[grid_.run_at(first + i).index];
        word |= codes<1>(first + i, own) << 8 * i;
      }
    }
    write_bytes(job_.packed + first / kOctet * grid_.bits, pack_eight(word, grid_.bits),
                (count * grid_.bits + 7) / 8);
  }

  __device__ bool exceeded() const { return exceeded_; }

 private:
  // One in each byte.
  template <int N>
  __device__ __forceinline__ uint64_t codes(int64_t first, Real scale) {
    const auto values = load<N>(x_ + first);
    Real scaled[N], level[N];
    int code[N];
    for (int i = 0; i < N; ++i) {
      const Real value = widen(values.item[i]);
      exceeded_ |= !(fabs(value) <= limit_);
      scaled[i] = value / divisor(scale);
    }
    search_.choose(first, scaled, code, level);
    uint64_t word = 0;
    for (int i = 0; i < N; ++i) word |= uint64_t{static_cast<uint32_t>(code[i])} << 8 * i;
    return word;
  }

  const Grid<Stored>& grid_;
  const Search<Stored>& search_;
  const Stored* x_;
  const nuq_packing& job_;
  const Real limit_;
  bool exceeded_ = false;
};

// To compute a scale, a team reads its run twice, the second time from the cache.
template <class Stored>
__global__ void __launch_bounds__(kThreads, 3)
    quantize(const __grid_constant__ Grid<Stored> grid, const Stored* x,
             const __grid_constant__ nuq_packing job) {
  __shared__ typename Search<Stored>::Memory memory;
  const Search<Stored> search(grid, memory);
  Packer<Stored> packer(grid, search, x, job);
  if (job.computes_scales) {
    for_each_run(grid, [&](const Run& run) {
      const auto scale = compute_scale(run, grid, x, static_cast<int>(job.scale_dtype));
      for (int64_t first = run.begin + lane_in_team(grid) * kOctet; first < run.end;
           first += grid.team * kOctet) {
        packer.pack(first, run.end, scale);
      }
    });
  } else {
    for (int64_t first = thread_number() * kOctet; first < grid.size;
         first += thread_count() * kOctet) {
      const Run run = grid.run_at(first);
      packer.pack(first, run.end, grid.scale[run.index]);
    }
  }
  if (packer.exceeded()) *job.exceeded = 1;
}

}  // namespace nuq

// What each instruction set provides: single-threaded kernels over a range of a checked grid.
#pragma once

#include "grid.h"

namespace nuq {

// Values handled at a time: few enough for their scratch copies to stay in the L1 cache.
constexpr int kTile = 1024;

// Whole rows if they fit in kTile columns. Otherwise as many whole squares as do, and at least one.
NUQ_INLINE int64_t patch_width(const nuq_block_float& job) {
  if (job.columns <= kTile) return job.columns;
  return greater<int64_t>(kTile / job.tile_columns, 1) * job.tile_columns;
}

// One thread's share of a histogram. Most of its octaves stay empty, so each is zeroed on first
// use.
struct PartialHistogram {
  // Two signs times 256 exponents, and one more for exact zeros.
  static constexpr int kOctaves = 513;
  // Zeros are common. They take turns among these bins, so that no addition waits for the last.
  static constexpr int kZeroBins = 16;
  double* bins;
  uint64_t* tallies;  // Scratch, one for each bin.
  bool in_use[kOctaves];
  int64_t left_out;
};

struct Kernels {
  void (*fake_quantize)(const nuq_grid&, int64_t begin, int64_t end, const void* x, void* out);
  void (*scale_and_round)(const nuq_grid&, int64_t first_run, int64_t end_run, int scale_dtype,
                          const void* x, void* out);
  void (*scale_from_range)(const nuq_grid&, int64_t first, int64_t end, int scale_dtype, bool cover,
                           const void* low, const void* high);
  // Writes codes of `bits` bits. `begin` is a multiple of 8. If the job has a flag for it, this
  // returns whether a value exceeded the limit.
  bool (*quantize)(const nuq_grid&, int64_t begin, int64_t end, const void* x, const nuq_packing&,
                   int bits);
  void (*dequantize)(const nuq_grid&, int64_t begin, int64_t end, const uint8_t* packed, void* out);
  void (*mask_gradient)(const nuq_grid&, int64_t begin, int64_t end, const void* x,
                        const void* gradient, void* out);
  void (*run_range)(const nuq_grid&, int64_t first_run, int64_t end_run, const void* x, void* low,
                    void* high);
  void (*accumulate)(const nuq_grid&, int64_t begin, int64_t end, const void* x,
                     const nuq_histogram&, PartialHistogram&);
  void (*pack)(const uint8_t* codes, int64_t count, int bits, uint8_t* packed);
  void (*unpack)(const uint8_t* packed, int64_t count, int bits, uint8_t* codes);
  // Returns false if it ran out of memory.
  bool (*linear)(const nuq_grid&, int64_t first_row, int64_t end_row, const uint8_t* packed,
                 const nuq_product&);
  void (*change_basis)(const nuq_basis&, int64_t first_row, int64_t end_row, const void* x,
                       void* out);
  void (*rotate)(const nuq_rotation&, int64_t first_run, int64_t end_run, const void* x, void* out);
  void (*block_float)(const nuq_block_float&, int64_t first_patch, int64_t end_patch, const void* x,
                      void* out);
  // These two return how many values were not ordinary. With `out`, the first rounds as well.
  int64_t (*measure_runs)(const nuq_grid&, int64_t first_run, int64_t end_run, const nuq_step&,
                          const void* x, void* out);
  int64_t (*measure_columns)(const nuq_grid&, int64_t first_slab, int64_t end_slab, const nuq_step&,
                             const void* x);
  void (*sum_runs)(const nuq_grid&, int64_t first_run, int64_t end_run, const nuq_backward&,
                   double* sums);
  void (*sum_levels)(const nuq_grid&, int64_t part, const nuq_backward&, double* sums);
  void (*sweep)(const nuq_sweep&, int64_t first_row, int64_t end_row);
};

// clang-format off
namespace generic { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
// clang-format on

}  // namespace nuq

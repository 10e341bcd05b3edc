// The C interface of the CPU and the CUDA library. It knows nothing of torch, so one build serves
// every release.
// nuq_observers/_kernels/abi.py mirrors these declarations: change NUQ_ABI_VERSION with them.
#pragma once

#include <stdint.h>

#define NUQ_ABI_VERSION 8
#define NUQ_EXPORT __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

enum { NUQ_OK, NUQ_BAD_ARGUMENT, NUQ_BAD_LEVELS, NUQ_NO_MEMORY, NUQ_DEVICE_ERROR };
enum { NUQ_GENERIC, NUQ_AVX2, NUQ_AVX512, NUQ_NEON };
enum { NUQ_FLOAT32, NUQ_FLOAT16, NUQ_BFLOAT16, NUQ_FLOAT64 };

// Where a call runs. A CUDA call only enqueues work: it never waits, and so cannot check levels.
typedef struct {
  int64_t unit;  // an instruction set, or a CUDA device
  void* stream;
} nuq_target;

// A contiguous tensor, cut into rows, and each row into runs of `run` values (the last may be
// short). Run r takes scale[r % scale_count]. Value i takes table (i / table_run) % table_count.
typedef struct {
  int64_t size, row, run, scale_count, table_run, table_count, level_count;
  int64_t dtype;
  const float* levels;  // table_count x level_count
  void* scale;          // float64 for NUQ_FLOAT64, otherwise float32
  const int64_t* seed;  // null rounds to nearest
} nuq_grid;

// A weighted histogram of x / scale, binned by the leading bits of float32(x / scale - pivot).
typedef struct {
  double* bins;  // (weight, weighted sum) for 2^(9 + mantissa_bits) bins, then for exact zeros
  int64_t mantissa_bits;
  double pivot;
  const double* scale_weight;  // one for each scale
  const double* value_weight;  // one for each value, or null
  int64_t* left_out;           // counts the values that were NaN, infinite or masks
  // CUDA alone, which adds in integers: no weight is greater, and four zeros for each bin.
  const double* heaviest;
  int64_t* tallies;
} nuq_histogram;

// out = x W^T + bias, where W is a grid of codes whose rows and runs are multiples of 8 long, and
// whose tables hold for whole rows. The tensors have the grid's dtype, which is not float64.
typedef struct {
  const void *x, *bias;  // rows x grid.row; one for each row of the grid, or null
  void* out;
  int64_t rows;
  int64_t scale_dtype;  // of the grid's scales: float32, float16 or bfloat16
  const float* gains;   // CUDA alone: what each row of x has been divided by, or null
} nuq_product;

// Multiplies each column of a matrix by its scale, and then takes the Hadamard transform of each
// `width` neighbours. With `back`, the transform comes first. Each step rounds to the dtype, which
// is not float64.
typedef struct {
  int64_t rows, columns, width, dtype, back;
  const void* column_scale;  // bfloat16, or null
  float* gains;  // CUDA alone, or null: gets powers of two that keep each row within float16
} nuq_basis;

// Rounding to packed codes, in one pass that can also compute the grid's scales. Each run must then
// have its own scale, and start on a multiple of 8 values.
typedef struct {
  int64_t computes_scales, scale_dtype;
  double limit;
  uint8_t* packed;
  uint8_t* exceeded;  // becomes 1 if a value is NaN, or greater in magnitude than the limit
} nuq_packing;

// Rounds each row's targets from left to right. `change` arrives holding a base, from which each
// rounded value is subtracted, and then target[k] += change[j] * coupling[j][k] for all k > j.
// `target` is scratch memory afterwards.
typedef struct {
  int64_t rows, columns, rows_each, table_count, level_count;
  float *target, *change;
  const float* scale;     // one for each value
  const float* coupling;  // columns x columns, for each `rows_each` rows
  const float* levels;    // one table, or one for each row
  uint8_t* codes;
} nuq_sweep;

// Values of float32 or float64, of which each `run` (the last may be short) is rotated by itself.
typedef struct {
  int64_t size, run, dtype, inverse;
  const int64_t* seed;
} nuq_rotation;

// A contiguous matrix, whose tiles (those at the edges may be short) each share an exponent.
typedef struct {
  int64_t rows, columns, tile_rows, tile_columns, mant_bits, dtype;
  const void* reach;  // the largest magnitude to assume in every tile, in the scale's type, or null
  const int64_t* seed;  // null rounds to nearest
} nuq_block_float;

// A step's scale is the fitted one, times the gain; the fitted one, moved in proportion to its
// block's absmax; max|x| / max|levels|; or the least with which the table covers the block.
enum { NUQ_GIVEN, NUQ_FOLLOW, NUQ_ABSMAX, NUQ_COVER };
enum { NUQ_SAMPLE_HEADER = 6 };

// A ring of `slots` batches, each of `rows` rows. The grid's runs are dealt out to the rows in
// turn. A row holds the least and the greatest value of those runs; the same for its source, which
// is either those runs or one group; the source's length; how many such sources it stands for; and
// `width` values of the source. Where a value is missing or not ordinary, it holds -FLT_MAX.
typedef struct {
  float* values;    // null records nothing
  int64_t* counts;  // of the batches so far, and of their values that were not ordinary
  int64_t slots, rows, width, of_groups;
} nuq_sample;

// A training step. It writes the grid's tables and scales, and then rounds onto them. Here a table
// may be padded with repeats of its last level.
typedef struct {
  int64_t rule, scale_dtype, gain_count, scratch_size;
  const float* fitted_levels;
  const void *fitted_scale, *fitted_absmax;  // as far as the rule needs them
  const float *log_gain, *log_gaps;          // gain_count and level_count - 1 a table, or null
  float* tables;  // the grid's levels, and after them as many slopes, for nuq_step_backward
  void* scratch;  // two numbers of the scale's type for each of step.h's PartialRanges
  nuq_sample sample;
} nuq_step;

// The gradients of a step, from the grid that it wrote. Those that are null are not computed.
typedef struct {
  const void *x, *gradient;
  void* of_x;  // the gradient, with zero where x was clipped
  float *of_gain, *of_gaps;
  double* scratch;  // for the gain one number a run, for the gaps one a level and TableParts
  int64_t gain_count, scratch_size;
  double values_each;  // how many values LSQ counts for each gain
} nuq_backward;

NUQ_EXPORT int nuq_abi_version(void);

NUQ_EXPORT int nuq_fake_quantize(const nuq_target* on, const nuq_grid* grid, const void* x,
                                 void* out);
// Also computes the grid's scales, rounded to `scale_dtype`. Each run must have its own.
NUQ_EXPORT int nuq_scale_and_round(const nuq_target* on, const nuq_grid* grid, int scale_dtype,
                                   const void* x, void* out);
// Computes the grid's scales from one range each. With `cover`, the table covers both its ends.
NUQ_EXPORT int nuq_scale_from_range(const nuq_target* on, const nuq_grid* grid, int scale_dtype,
                                    int cover, const void* low, const void* high);
NUQ_EXPORT int nuq_encode(const nuq_target* on, const nuq_grid* grid, const void* x,
                          uint8_t* codes);
NUQ_EXPORT int nuq_quantize(const nuq_target* on, const nuq_grid* grid, const void* x,
                            const nuq_packing* job);
NUQ_EXPORT int nuq_dequantize(const nuq_target* on, const nuq_grid* grid, const uint8_t* packed,
                              void* out);
NUQ_EXPORT int nuq_mask_gradient(const nuq_target* on, const nuq_grid* grid, const void* x,
                                 const void* gradient, void* out);
// The least and greatest ordinary value of each run, in the scale's type.
NUQ_EXPORT int nuq_run_range(const nuq_target* on, const nuq_grid* grid, const void* x, void* low,
                             void* high);
NUQ_EXPORT int nuq_accumulate(const nuq_target* on, const nuq_grid* grid, const void* x,
                              const nuq_histogram* into);
// With a null `out` it only records.
NUQ_EXPORT int nuq_step_forward(const nuq_target* on, const nuq_grid* grid, const nuq_step* step,
                                const void* x, void* out);
NUQ_EXPORT int nuq_step_backward(const nuq_target* on, const nuq_grid* grid,
                                 const nuq_backward* job);
NUQ_EXPORT int nuq_pack(const nuq_target* on, const uint8_t* codes, int64_t count, int bits,
                        uint8_t* packed);
NUQ_EXPORT int nuq_unpack(const nuq_target* on, const uint8_t* packed, int64_t count, int bits,
                          uint8_t* codes);
NUQ_EXPORT int nuq_linear(const nuq_target* on, const nuq_grid* grid, const uint8_t* packed,
                          const nuq_product* product);
NUQ_EXPORT int nuq_sweep_columns(const nuq_target* on, const nuq_sweep* job);
// In these three, `out` may be `x`, unless there are gains.
NUQ_EXPORT int nuq_change_basis(const nuq_target* on, const nuq_basis* job, const void* x,
                                void* out);
NUQ_EXPORT int nuq_rotate(const nuq_target* on, const nuq_rotation* job, const void* x, void* out);
NUQ_EXPORT int nuq_round_block_float(const nuq_target* on, const nuq_block_float* job,
                                     const void* x, void* out);

// The CUDA library alone

// Describes the calling thread's last NUQ_DEVICE_ERROR.
NUQ_EXPORT const char* nuq_device_error(void);
// Whether the device, and this library's code for it, are of sm_80 or later.
NUQ_EXPORT int nuq_has_tensor_cores(const nuq_target* on, int* answer);
// nuq_linear for float16 and bfloat16, with one table of 2 to 4 bits, which it rounds to that type.
// Rows are multiples of 64 long, and runs of 32. The inputs start on 16 bytes, and the codes on 8.
NUQ_EXPORT int nuq_linear_on_tensor_cores(const nuq_target* on, const nuq_grid* grid,
                                          const uint8_t* packed, const nuq_product* product);

// The CPU library alone

typedef void (*nuq_range_body)(int64_t begin, int64_t end, void* context);
typedef int32_t (*nuq_parallel_for)(int64_t begin, int64_t end, int64_t grain, nuq_range_body body,
                                    void* context);

NUQ_EXPORT int nuq_supports(int isa);
// Lends the caller's thread pool to the kernels. Without one they run on the calling thread.
NUQ_EXPORT void nuq_set_parallel_for(nuq_parallel_for parallel_for);

// Sets a bit for each of `size` finite values whose magnitude exceeds the threshold. It writes
// their number to `count`, and to `rest` the sum of the other magnitudes, divided by `size`.
typedef struct {
  int64_t size, dtype;  // float32 or float64
  double threshold;
  uint8_t* bitmap;
  int64_t count;
  double rest;
} nuq_marking;

NUQ_EXPORT int nuq_mark_above(const void* x, nuq_marking* job);

// Copies the `count` marked ones of `size` items to `marked`, or with `scatters` back. If `all` is
// null, `marked` gets their positions, as int64. If `marked` is null, the marks are only counted.
typedef struct {
  int64_t size, count, item_size, scatters;  // Items take 1, 4 or 8 bytes.
  const uint8_t* bitmap;
  void *all, *marked;
} nuq_selection;

NUQ_EXPORT int nuq_move_marked(const nuq_selection* job, int64_t* found);

// The best `level_count` levels for `count` > `level_count` increasing, weighted points. Every
// pinned point becomes a level, as do the two ends when `stochastic` is set.
NUQ_EXPORT int nuq_optimal_levels(const double* points, const double* weights,
                                  const uint8_t* pinned, int64_t count, int64_t level_count,
                                  int stochastic, double* levels);

#ifdef __cplusplus
}
#endif

// The geometry of a grid, and the checks of arguments that both libraries make.
#pragma once

#include "element.h"
#include "nuq.h"

namespace nuq {

NUQ_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

NUQ_INLINE int64_t runs_in_row(const nuq_grid& grid) { return ceil_div(grid.row, grid.run); }

NUQ_INLINE int64_t run_count(const nuq_grid& grid) {
  return grid.size / grid.row * runs_in_row(grid);
}

NUQ_INLINE int64_t run_begin(const nuq_grid& grid, int64_t run) {
  return run / runs_in_row(grid) * grid.row + run % runs_in_row(grid) * grid.run;
}

NUQ_INLINE const float* levels_of_run(const nuq_grid& grid, int64_t run) {
  if (grid.table_count == 1) return grid.levels;
  return grid.levels + run_begin(grid, run) / grid.table_run % grid.table_count * grid.level_count;
}

template <class Stored>
using RealOf = typename Format<Stored>::Real;

// Calls body(Stored{}) with the storage type that a dtype code names.
template <class Body>
static inline void with_dtype(int64_t dtype, Body body) {
  if (dtype == NUQ_FLOAT32) body(float{});
  if (dtype == NUQ_FLOAT16) body(Half{});
  if (dtype == NUQ_BFLOAT16) body(BFloat16{});
  if (dtype == NUQ_FLOAT64) body(double{});
}

// The same for products, which take no float64.
template <class Body>
static inline void with_product_dtype(int64_t dtype, Body body) {
  if (dtype == NUQ_FLOAT32) return body(float{});
  if (dtype == NUQ_FLOAT16) return body(Half{});
  body(BFloat16{});
}

template <class Body>
static inline void with_real(int64_t dtype, Body body) {
  dtype == NUQ_FLOAT64 ? body(double{}) : body(float{});
}

template <class Real>
NUQ_INLINE Real hadamard_norm(int64_t width) {
  return static_cast<Real>(1 / sqrt(static_cast<double>(width)));
}

// A run is rotated in passes over `width` values, a power of two. If that is less than its length,
// the passes take turns between its two ends.
struct RotatedRun {
  NUQ_MEMBER RotatedRun(const nuq_rotation& job, int64_t run)
      : begin(run * job.run), length(lesser(job.run, job.size - begin)) {
    while (2 * width <= length) width *= 2;
    const int rounds = length < kLeastRotated ? 0 : width < kLeastForTwoRounds ? 4 : 2;
    passes = width == length ? rounds : 2 * rounds;
    width = passes ? width : 0;
  }

  NUQ_MEMBER int64_t first(int pass) const { return begin + pass % 2 * (length - width); }

  int64_t begin, length, width = 1;
  int passes;
};

struct Patch {
  int64_t top, bottom, left, right;
};

// A matrix cut into patches that are one tile high, and `width` wide.
struct Patches {
  NUQ_MEMBER Patches(const nuq_block_float& job, int64_t patch_width)
      : rows(job.rows),
        columns(job.columns),
        height(job.tile_rows),
        width(patch_width),
        across(ceil_div(columns, width)),
        count(ceil_div(rows, height) * across) {}

  NUQ_MEMBER Patch operator[](int64_t number) const {
    const int64_t top = number / across * height, left = number % across * width;
    return {top, lesser(top + height, rows), left, lesser(left + width, columns)};
  }

  int64_t rows, columns, height, width, across, count;
};

template <class... Pointers>
static inline bool is_grid(const nuq_grid* grid, Pointers... pointers) {
  return grid && (pointers && ...) && grid->size > 0 && grid->row > 0 &&
         grid->size % grid->row == 0 && grid->run > 0 && grid->run <= grid->row && grid->scale &&
         grid->scale_count > 0 && grid->table_run > 0 && grid->table_count > 0 &&
         grid->dtype >= NUQ_FLOAT32 && grid->dtype <= NUQ_FLOAT64;
}

template <class... Pointers>
static inline bool is_grid_with_levels(const nuq_grid* grid, Pointers... pointers) {
  return is_grid(grid, pointers...) && grid->levels && grid->level_count >= 2 &&
         grid->level_count <= kMaxLevels;
}

static inline bool is_histogram(const nuq_histogram* histogram) {
  return histogram && histogram->bins && histogram->scale_weight && histogram->left_out &&
         histogram->mantissa_bits >= 5 && histogram->mantissa_bits <= 12;
}

static inline bool are_codes(const uint8_t* from, int64_t count, int bits, const uint8_t* to) {
  return from && to && count > 0 && bits >= 1 && bits <= 8;
}

static inline bool is_packing(const nuq_grid* grid, const void* x, const nuq_packing* job) {
  if (!is_grid_with_levels(grid, x, job) || !job->packed || !job->exceeded) return false;
  const bool runs_start_on_bytes = (grid->run % 8 == 0 || grid->run == grid->row) &&
                                   (grid->row % 8 == 0 || grid->row == grid->size);
  return job->limit >= 0 &&
         (!job->computes_scales || (runs_start_on_bytes && grid->scale_count == run_count(*grid)));
}

static inline bool is_sweep(const nuq_sweep* job) {
  return job && job->target && job->change && job->scale && job->coupling && job->levels &&
         job->codes && job->rows > 0 && job->columns > 0 && job->rows_each > 0 &&
         job->table_count > 0 && job->level_count >= 2 && job->level_count <= kMaxLevels;
}

static inline bool is_product(const nuq_grid* grid, const uint8_t* packed,
                              const nuq_product* product) {
  return is_grid_with_levels(grid, packed, product) && product->x && product->out &&
         product->rows > 0 && grid->dtype != NUQ_FLOAT64 && grid->row % 8 == 0 &&
         grid->run % 8 == 0 && grid->table_run % grid->row == 0 &&
         grid->scale_count % runs_in_row(*grid) == 0 && product->scale_dtype >= NUQ_FLOAT32 &&
         product->scale_dtype <= NUQ_BFLOAT16;
}

constexpr int kWidestBasis = 64;

static inline bool is_basis(const nuq_basis* job, const void* x, const void* out) {
  return job && x && out && job->rows > 0 && job->columns > 0 && job->width > 0 &&
         kWidestBasis % job->width == 0 && job->columns % job->width == 0 &&
         job->dtype >= NUQ_FLOAT32 && job->dtype <= NUQ_BFLOAT16 &&
         (!job->gains || (!job->back && x != out));
}

static inline bool is_rotation(const nuq_rotation* job, const void* x, const void* out) {
  return job && x && out && job->seed && job->run > 0 && job->run <= job->size &&
         (job->dtype == NUQ_FLOAT32 || job->dtype == NUQ_FLOAT64);
}

static inline bool is_block_float(const nuq_block_float* job, const void* x, const void* out) {
  return job && x && out && job->tile_rows > 0 && job->tile_rows <= job->rows &&
         job->tile_columns > 0 && job->tile_columns <= job->columns && job->mant_bits >= 1 &&
         job->mant_bits <= 23 && job->dtype >= NUQ_FLOAT32 && job->dtype <= NUQ_FLOAT64;
}

}  // namespace nuq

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

static inline bool is_product(const nuq_grid* grid, const uint8_t* packed,
                              const nuq_product* product) {
  return is_grid_with_levels(grid, packed, product) && product->x && product->out &&
         product->rows > 0 && grid->dtype != NUQ_FLOAT64 && grid->row % 8 == 0 &&
         grid->run % 8 == 0 && grid->table_run % grid->row == 0 &&
         grid->scale_count % runs_in_row(*grid) == 0;
}

}  // namespace nuq

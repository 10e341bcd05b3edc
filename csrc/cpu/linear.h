// Multiplies inputs by a packed matrix, whose weights exist only in registers.
#pragma once

#include "cpu/batch_product.h"
#include "cpu/row_product.h"
#ifdef NUQ_ISA_AVX512
#include "cpu/pair_product.h"
#endif

namespace nuq::NUQ_ISA {

// Up to this many inputs, decoding the weights in vectors beats loading them one by one.
NUQ_INLINE int64_t most_for_row_product([[maybe_unused]] int bits) {
#if defined(NUQ_ISA_AVX512)
  return bits <= 6 ? 16 : 8;
#elif defined(NUQ_ISA_AVX2) || defined(NUQ_ISA_NEON)
  return bits <= 4 ? 8 : 4;
#else
  return 4;
#endif
}

static bool linear(const nuq_grid& grid, int64_t first, int64_t end, const uint8_t* packed,
                   const nuq_product& operands) {
  const int bits = bits_for(grid.level_count);
  bool complete = true;
#ifdef NUQ_ISA_AVX512
  if (multiplies_pairs(grid)) {
    const auto run = bits == 2   ? multiply_pairs<2>
                     : bits == 3 ? multiply_pairs<3>
                                 : multiply_pairs<4>;
    return run(grid, first, end, packed, operands);
  }
#endif
  int64_t row = 0;
  while (complete && grid.table_count == 1 && operands.rows - row > most_for_row_product(bits)) {
    const int rows = static_cast<int>(lesser<int64_t>(operands.rows - row, BatchProduct<2>::kRows));
    complete = rows > BatchProduct<1>::kRows
                   ? BatchProduct<2>(grid, packed, operands).multiply(row, rows, first, end)
                   : BatchProduct<1>(grid, packed, operands).multiply(row, rows, first, end);
    row += rows;
  }
  if (!complete || row == operands.rows) return complete;
  with_bits(bits, [&](auto width) {
    complete = RowProduct<decltype(width)::value>(grid, packed, operands).multiply(row, first, end);
  });
  return complete;
}

}  // namespace nuq::NUQ_ISA

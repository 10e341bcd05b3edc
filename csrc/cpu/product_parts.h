// What the two products share: their scratch memory, the weight's scales, and the results.
#pragma once

#include <stdlib.h>

#include "cpu/tiles.h"

namespace nuq::NUQ_ISA {

// Zeroed, and aligned to a vector. It is null if there was no memory.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count)
      : memory_(calloc(count * sizeof(T) + kVectorBytes, 1)),
        aligned_(memory_ ? (reinterpret_cast<uintptr_t>(memory_) | (kVectorBytes - 1)) + 1 : 0) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { free(memory_); }

  T* get() const { return reinterpret_cast<T*>(aligned_); }

 private:
  void* const memory_;
  const uintptr_t aligned_;
};

__attribute__((noinline)) static void read_floats(const void* tensor, int64_t dtype, int64_t begin,
                                                  int64_t count, float* to) {
  with_product_dtype(dtype, [&](auto stored) {
    const auto* from = static_cast<const decltype(stored)*>(tensor) + begin;
    for (int64_t done = 0; done < count; done += kTile) {
      widen_all(from + done, static_cast<int>(lesser<int64_t>(count - done, kTile)), to + done);
    }
  });
}

// The scales of `count` rows of the matrix, one row after another.
static void read_scales(const nuq_grid& grid, const nuq_product& operands, int64_t first,
                        int64_t count, float* to) {
  const int64_t runs = runs_in_row(grid);
  for (int64_t done = 0; done < count * runs;) {
    const int64_t begin = (first * runs + done) % grid.scale_count;
    const int64_t length = lesser(count * runs - done, grid.scale_count - begin);
    read_floats(grid.scale, operands.scale_dtype, begin, length, to + done);
    done += length;
  }
}

// Adds the bias, and writes sums[k * stride + i] as output `first + k` of input `row + i`.
__attribute__((noinline)) static void write_sums(const nuq_grid& grid, const nuq_product& operands,
                                                 int64_t row, int rows, int64_t first, int count,
                                                 const float* sums, int stride) {
  const int64_t outputs = grid.size / grid.row;
  with_product_dtype(grid.dtype, [&](auto stored) {
    const auto* bias = static_cast<const decltype(stored)*>(operands.bias);
    auto* out = static_cast<decltype(stored)*>(operands.out) + row * outputs + first;
    for (int i = 0; i < rows; ++i, out += outputs) {
      for (int k = 0; k < count; ++k) {
        narrow(sums[k * stride + i] + (bias ? widen(bias[first + k]) : 0), out[k]);
      }
    }
  });
}

}  // namespace nuq::NUQ_ISA

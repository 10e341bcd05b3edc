// Multiplies a batch of inputs by a packed matrix with one table. The lanes of a vector are inputs.
//
// A level goes from the table straight into all lanes, by one load. So every width costs the same,
// and the vector units do nothing but multiply and add.
#pragma once

#include "cpu/packing.h"
#include "cpu/product_parts.h"

namespace nuq::NUQ_ISA {

template <int kVectors>
class BatchProduct {
  using V = Reals<float>;
  static constexpr int kLanes = Lanes<float>::kCount;
  // Their sums fill the registers that the inputs and a level leave free.
  static constexpr int kOutputs = kVectors == 1 ? 10 : 6;

 public:
  static constexpr int kRows = kVectors * kLanes;

  BatchProduct(const nuq_grid& grid, const uint8_t* packed, const nuq_product& operands)
      : grid_(grid),
        operands_(operands),
        packed_(packed),
        runs_(runs_in_row(grid)),
        bits_(bits_for(grid.level_count)),
        inputs_(kRows * grid.row),
        scales_(kOutputs * runs_) {
    for (int code = 0; code < 1 << bits_; ++code) {
      levels_[code] = grid.levels[lesser<int64_t>(code, grid.level_count - 1)];
    }
  }

  // Takes up to kRows inputs. Returns false if there was no memory.
  bool multiply(int64_t row, int rows, int64_t first, int64_t end) {
    if (!inputs_.get() || !scales_.get()) return false;
    set_inputs(row, rows);
    for (int64_t output = first; output < end; output += kOutputs) {
      // Beyond `count`, earlier codes and scales are multiplied again, and not used.
      const int count = static_cast<int>(lesser<int64_t>(kOutputs, end - output));
      read_scales(grid_, operands_, output, count, scales_.get());
      alignas(64) float sums[kOutputs][kRows] = {};
      for (int64_t column = 0; column < grid_.row; column += kTile) {
        const int width = static_cast<int>(lesser<int64_t>(kTile, grid_.row - column));
        for (int k = 0; k < count; ++k) {
          unpack(packed_ + ((output + k) * grid_.row + column) / 8 * bits_, width, bits_, codes_[k]);
        }
        add_tile(packed_ + ((output + kOutputs) * grid_.row + column) / 8 * bits_, column, width,
                 sums);
      }
      write_sums(grid_, operands_, row, rows, output, count, sums[0], kRows);
    }
    return true;
  }

 private:
  void set_inputs(int64_t first, int rows) {
    constexpr int kStrip = 128;
    for (int64_t column = 0; column < grid_.row; column += kStrip) {
      const int width = static_cast<int>(lesser<int64_t>(kStrip, grid_.row - column));
      float* to = inputs_.get() + column * kRows;
      for (int row = 0; row < rows; ++row) {
        float values[kStrip];
        read_floats(operands_.x, grid_.dtype, (first + row) * grid_.row + column, width, values);
        for (int i = 0; i < width; ++i) to[i * kRows + row] = values[i];
      }
    }
  }

  __attribute__((noinline)) void add_tile(const uint8_t* next, int64_t column, int width,
                                          float (*sums)[kRows]) const {
    const float *x = inputs_.get() + column * kRows, *scales = scales_.get();
    for (int64_t i = 0, run = column / grid_.run; i < width; ++run) {
      const int64_t stop = lesser<int64_t>(width, (run + 1) * grid_.run - column);
      for (int k = 0; k < kOutputs; ++k) prefetch(next, (k * grid_.row + i) / 8 * bits_);
      V parts[kOutputs][kVectors] = {};
#pragma GCC unroll 2
      for (; i < stop; ++i, x += kRows) {
        V inputs[kVectors];
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v) inputs[v] = load<V>(x + v * kLanes);
#pragma GCC unroll 16
        for (int k = 0; k < kOutputs; ++k) {
          const V level = broadcast(levels_[codes_[k][i]]);
#pragma GCC unroll 2
          for (int v = 0; v < kVectors; ++v) {
            parts[k][v] = multiply_add(level, inputs[v], parts[k][v]);
          }
        }
      }
#pragma GCC unroll 16
      for (int k = 0; k < kOutputs; ++k) {
        const V scale = broadcast(scales[k * runs_ + run]);
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v) {
          float* sum = sums[k] + v * kLanes;
          store(sum, multiply_add(parts[k][v], scale, load<V>(sum)));
        }
      }
    }
  }

  const nuq_grid& grid_;
  const nuq_product& operands_;
  const uint8_t* const packed_;
  const int64_t runs_;
  const int bits_;
  Scratch<float> inputs_, scales_;
  float levels_[kMaxLevels];
  alignas(64) uint8_t codes_[kOutputs][kTile + 64] = {};
};

}  // namespace nuq::NUQ_ISA

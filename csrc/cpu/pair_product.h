// Multiplies bfloat16 inputs by a packed matrix in their own arithmetic. Sums are float32.
#pragma once

#include "cpu/pair_decoder.h"

namespace nuq::NUQ_ISA {

// The lanes of a vector are inputs, and each pair of weights goes to all of them. Writes the sums
// of kOutputs rows of `weights`.
template <int kVectors, int kOutputs, int kRows>
__attribute__((noinline)) void multiply_batch(const uint32_t* x, const uint32_t* weights,
                                              int64_t pairs, float (*out)[kRows]) {
  Reals<float> sums[kOutputs][kVectors] = {};
  for (int64_t chunk = 0; chunk < pairs; chunk += kChunkPairs, weights += kOutputs * kChunkPairs) {
#pragma GCC unroll 2
    for (int i = 0; i < kChunkPairs; ++i, x += kVectors * kPairLanes) {
      Pairs inputs[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) inputs[v] = load<Pairs>(x + v * kPairLanes);
#pragma GCC unroll 8
      for (int k = 0; k < kOutputs; ++k) {
        const Pairs weight = Pairs{} + weights[k * kChunkPairs + i];
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) add_products(sums[k][v], weight, inputs[v]);
      }
    }
  }
#pragma GCC unroll 8
  for (int k = 0; k < kOutputs; ++k) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) store(out[k] + v * kPairLanes, sums[k][v]);
  }
}

template <int kBits, int kScales>
class PairProduct {
  using Decoder = PairDecoder<kBits, kScales>;
  using V = Reals<float>;
  // The sums of so many inputs and outputs fill the registers: in a batch, and with a few inputs.
  static constexpr int kBatchRows = 64, kBatchOutputs = 6, kFewRows = 4, kFewOutputs = 4;
  static constexpr int kPanel = Decoder::kPanel, kLeastBatch = 21;

 public:
  PairProduct(const nuq_grid& grid, const uint8_t* packed, const nuq_product& operands)
      : grid_(grid),
        operands_(operands),
        decoder_(grid, packed, operands),
        pairs_(decoder_.chunks * kChunkPairs),
        inputs_(pairs_ * (has_batch() ? kBatchRows : lesser<int64_t>(operands.rows, kFewRows))),
        weights_(has_batch() ? pairs_ * kBatchOutputs : 0) {}

  // Returns false if there was no memory.
  bool multiply(int64_t first, int64_t end) {
    if (!decoder_.has_memory() || !inputs_.get() || !weights_.get()) return false;
    for (int64_t row = 0, rest; (rest = operands_.rows - row) > 0;) {
      const int rows =
          static_cast<int>(lesser<int64_t>(rest, rest < kLeastBatch ? kFewRows : kBatchRows));
      set_inputs(row, rows);
      for (int64_t output = first; output < end; output += kPanel) {
        const int count = static_cast<int>(lesser<int64_t>(kPanel, end - output));
        alignas(64) float sums[kPanel][kBatchRows];
        decoder_.set_panel(output, count);
        for (int k = 0; k<count; k += rows> kFewRows ? kBatchOutputs : kFewOutputs) {
          rows > kFewRows ? batch(rows, k, sums + k) : few<kFewRows>(rows, k, sums + k);
        }
        write_sums(grid_, operands_, row, rows, output, count, sums[0], kBatchRows);
      }
      row += rows;
    }
    return true;
  }

 private:
  bool has_batch() const { return operands_.rows >= kLeastBatch; }

  void set_inputs(int64_t first, int rows) {
    const int lanes = (rows + kPairLanes - 1) / kPairLanes * kPairLanes;
    for (int64_t chunk = 0; chunk < decoder_.chunks; ++chunk) {
      for (int row = 0; row < rows; ++row) {
        if (rows > kFewRows) {
          uint32_t* to = inputs_.get() + chunk * kChunkPairs * lanes + row;
          arrange_pairs(grid_, operands_.x, first + row, chunk, to, lanes);
        } else {
          uint32_t* to = inputs_.get() + (chunk * rows + row) * kChunkPairs;
          arrange_pairs(grid_, operands_.x, first + row, chunk, to, 1);
        }
      }
    }
  }

  __attribute__((noinline, flatten)) void batch(int rows, int first, float (*out)[kBatchRows]) {
    uint32_t* const weights = weights_.get();
    for (int k = 0; k < kBatchOutputs; ++k) {
      const auto row = decoder_.row(first + k);
      for (int64_t chunk = 0; chunk < decoder_.chunks; ++chunk) {
        uint32_t* to = weights + (chunk * kBatchOutputs + k) * kChunkPairs;
        decoder_.decode(row, decoder_.place(chunk), kBatchOutputs,
                        [to](int j, Pairs pairs) { store(to + j * kPairLanes, pairs); });
      }
    }
    const auto run = rows > 3 * kPairLanes   ? multiply_batch<4, kBatchOutputs, kBatchRows>
                     : rows > 2 * kPairLanes ? multiply_batch<3, kBatchOutputs, kBatchRows>
                                             : multiply_batch<2, kBatchOutputs, kBatchRows>;
    run(inputs_.get(), weights, pairs_, out);
  }

  template <int kCount>
  NUQ_METHOD void few(int rows, int first, float (*out)[kBatchRows]) const {
    if constexpr (kCount > 1) {
      if (rows < kCount) return few<kCount - 1>(rows, first, out);
    }
    dot<kCount>(first, out);
  }

  // The lanes of a vector are columns, and the weights stay in registers.
  template <int kCount>
  __attribute__((noinline, flatten)) void dot(int first, float (*out)[kBatchRows]) const {
    // One input alone would wait for each product in turn.
    constexpr int kChains = kCount == 1 ? 2 : 1;
    V sums[kFewOutputs][kCount][kChains] = {};
    typename Decoder::Row rows[kFewOutputs];
#pragma GCC unroll 4
    for (int k = 0; k < kFewOutputs; ++k) rows[k] = decoder_.row(first + k);
    const uint32_t* x = inputs_.get();
    for (int64_t chunk = 0; chunk < decoder_.chunks; ++chunk, x += kCount * kChunkPairs) {
      const auto place = decoder_.place(chunk);
#pragma GCC unroll 4
      for (int k = 0; k < kFewOutputs; ++k) {
        decoder_.decode(rows[k], place, kFewOutputs, [&](int j, Pairs weights) {
#pragma GCC unroll 4
          for (int row = 0; row < kCount; ++row) {
            const auto inputs = load<Pairs>(x + row * kChunkPairs + j * kPairLanes);
            add_products(sums[k][row][j % kChains], weights, inputs);
          }
        });
      }
    }
#pragma GCC unroll 4
    for (int k = 0; k < kFewOutputs; ++k) {
#pragma GCC unroll 4
      for (int row = 0; row < kCount; ++row) {
        const V* own = sums[k][row];
        const V sum = kChains == 1 ? own[0] : own[0] + own[kChains - 1];
        out[k][row] = reduce_lanes<float>(sum, [](auto a, auto b) { return a + b; });
      }
    }
  }

  const nuq_grid& grid_;
  const nuq_product& operands_;
  Decoder decoder_;
  const int64_t pairs_;
  Scratch<uint32_t> inputs_, weights_;
};

template <int kBits>
bool multiply_pairs(const nuq_grid& grid, int64_t first, int64_t end, const uint8_t* packed,
                    const nuq_product& operands) {
  return grid.run % 64 == 0 || grid.run == grid.row
             ? PairProduct<kBits, 2>(grid, packed, operands).multiply(first, end)
             : PairProduct<kBits, 4>(grid, packed, operands).multiply(first, end);
}

}  // namespace nuq::NUQ_ISA

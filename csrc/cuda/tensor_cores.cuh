// out = x W^T for a few rows of 16-bit inputs, on tensor cores, straight from the stored codes.
//
// The terms of a sum may come in any order. So each lane loads 16 neighbouring codes and their
// inputs, and hands both to mma as they lie. Four lanes cover a chunk of 64 columns, which has one
// scale. That multiplies the chunk's sum in float32, so of a weight only the level is rounded.
// Where each half of a chunk has its own scale, lanes first trade codes, to have eight from each.
#pragma once

#include "cuda/codes.cuh"
#include "cuda/mma.cuh"

namespace nuq {

constexpr int kChunk = 64, kLaneCodes = 16, kWarps = kThreads / kWarp;

static inline bool suits_tensor_cores(const nuq_grid* grid, const uint8_t* packed,
                                      const nuq_product* product) {
  return is_product(grid, packed, product) && grid->table_count == 1 && grid->row % kChunk == 0 &&
         grid->run % (kChunk / 2) == 0 && grid->row <= INT32_MAX / 2 &&
         reinterpret_cast<uintptr_t>(packed) % 8 == 0 &&
         reinterpret_cast<uintptr_t>(product->x) % 16 == 0;
}

// What a block computes at a time: M x N results of mma, from chunks with this many scales.
template <int M, int N, int S>
struct ProductTile {
  static constexpr int kM = M, kN = N, kScales = S, kOutputs = 16 * M, kRows = 8 * N;
};

// The levels of every pair of codes, so that one read gives two. Each lane has its own copy, in its
// own bank.
template <class Stored, int kBits>
class PairTable {
  static constexpr int kPairs = 1 << 2 * kBits, kEntryShift = 7;

 public:
  using Memory = Pack<uint32_t, 4>[kPairs * kWarp / 4];

  // The whole block must call this.
  __device__ PairTable(const Grid<Stored>& grid, Memory& memory) : memory_(memory) {
    const int last = grid.level_count - 1;
    // Levels may have any size. A power of two brings them into the type's range, and rounds none.
    const float extent = greater(greater(-grid.levels[0], grid.levels[last]), 0x1p-110f);
    unit_ = without_mantissa(extent) * (std::is_same_v<Stored, Half> ? 0x1p-14f : 1);
    Stored own;
    narrow(grid.levels[lesser<int>(threadIdx.x % kWarp, last)] / unit_, own);
    const auto level = [&](int code) { return __shfl_sync(kWholeWarp, uint32_t{own.bits}, code); };
    for (int i = threadIdx.x; i < kPairs * kWarp / 4; i += kThreads) {
      const int pair = i / (kWarp / 4);
      const uint32_t both = level(pair % (1 << kBits)) | level(pair >> kBits) << 16;
      memory[i] = {{both, both, both, both}};
    }
    __syncthreads();  // The table is written.
  }

  // What the table's levels must be multiplied by.
  __device__ float unit() const { return unit_; }

  // The levels of the codes 2 * pair and 2 * pair + 1.
  __device__ __forceinline__ uint32_t levels(uint64_t codes, int pair) const {
    const int shift = 2 * kBits * pair - kEntryShift;
    const auto moved = static_cast<uint32_t>(shift < 0 ? codes << -shift : codes >> shift);
    const uint32_t offset = (moved & (kPairs - 1) << kEntryShift) | threadIdx.x % kWarp * 4;
    return *reinterpret_cast<const uint32_t*>(reinterpret_cast<const char*>(memory_) + offset);
  }

 private:
  const Memory& memory_;
  float unit_;
};

// A lane's view of one row of the weight.
template <int kBits, int kScales>
class CodeRow {
 public:
  // As it was loaded. Nothing is computed from it, so that no instruction waits for the load.
  struct Piece {
    uint32_t low, high, scales[kScales];

    // This lane's codes under each scale. The whole warp must call it.
    __device__ __forceinline__ void codes(uint64_t (&under)[kScales]) const {
      uint64_t own = uint64_t{high} << 32 | low;
      if constexpr (kBits == 3) own >>= threadIdx.x % 2 * 16;  // Six bytes may start in mid-word.
      if constexpr (kScales == 1) {
        under[0] = own;
      } else {
        const auto early = static_cast<uint32_t>(own);
        const auto late = static_cast<uint32_t>(own >> 8 * kBits);
        const bool in_second_half = threadIdx.x & 2;
        const uint32_t traded = __shfl_xor_sync(kWholeWarp, in_second_half ? early : late, 2);
        under[0] = in_second_half ? traded : early, under[1] = in_second_half ? late : traded;
      }
    }
  };

  // Where in a chunk the first or the second eight of those codes lie.
  __device__ __forceinline__ static int column(int eight) {
    const int place = threadIdx.x % 4;
    return kScales == 1 ? 16 * place + 8 * eight : 32 * eight + place % 2 * 16 + place / 2 * 8;
  }

  template <class Stored>
  __device__ __forceinline__ void point_at(const Grid<Stored>& grid, const uint8_t* packed,
                                           int scale_dtype, int64_t output) {
    const int64_t start = output * grid.row.value;
    words_ = reinterpret_cast<const uint32_t*>(packed) + start / 32 * kBits +
             threadIdx.x % 4 * kLaneCodes * kBits / 32;
    scales_.point_at(grid, scale_dtype, start);
  }

  __device__ __forceinline__ Piece fetch(int chunk, int scale_dtype,
                                         const int (&runs)[kScales]) const {
    const uint32_t* from = words_ + chunk * (kChunk * kBits / 32);
    Piece piece;
    if constexpr (kBits == 4) {
      const auto words = load<2>(from);
      piece.low = words.item[0], piece.high = words.item[1];
    } else {
      piece.low = from[0], piece.high = kBits == 3 ? from[1] : 0;
    }
#pragma unroll
    for (int i = 0; i < kScales; ++i) piece.scales[i] = scales_.bits(scale_dtype, runs[i]);
    return piece;
  }

 private:
  const uint32_t* words_;
  RowScales scales_;
};

// A warp's share of the columns of one tile. Past the last output or row, it repeats that one.
template <class Stored, int kBits, class Tile>
class WarpProduct {
  static constexpr int M = Tile::kM, N = Tile::kN, S = Tile::kScales;
  static constexpr int kAhead = N <= 2 ? 4 : 2;  // The chunks of codes on their way from memory.
  using Row = CodeRow<kBits, S>;
  using Piece = typename Row::Piece;
  using Inputs = Pack<uint32_t, 4>[N][2];

 public:
  __device__ __forceinline__ WarpProduct(const Grid<Stored>& grid, const uint8_t* packed,
                                         const nuq_product& product, int64_t first_output,
                                         int64_t outputs, int64_t first_row)
      : grid_(grid), scale_dtype_(static_cast<int>(product.scale_dtype)) {
    const int line = threadIdx.x % kWarp / 4;
#pragma unroll
    for (int i = 0; i < 2 * M; ++i) {
      const int64_t output = lesser(first_output + 8 * i + line, outputs - 1);
      rows_[i].point_at(grid, packed, scale_dtype_, output);
    }
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const int64_t row = lesser(first_row + 8 * n + line, product.rows - 1);
      inputs_[n] = static_cast<const Stored*>(product.x) + row * grid.row.value + Row::column(0);
    }
  }

  __device__ __forceinline__ void add_up(const PairTable<Stored, kBits>& table,
                                         float (&sums)[M][N][4]) const {
    const int chunks = static_cast<int>(grid_.row.value / kChunk);
    const int share = (chunks + kWarps - 1) / kWarps;
    // From the shuffle the compiler learns that the whole warp takes the same branches.
    const int begin = __shfl_sync(kWholeWarp, threadIdx.x / kWarp, 0) * share;
    const int end = lesser(begin + share, chunks);
    Inputs inputs[2] = {};  // Those of this chunk, and of the next.
    if (begin < end) fetch(begin, inputs[0]);
    Piece ahead[kAhead][2 * M] = {};
#pragma unroll
    for (int slot = 0; slot < kAhead; ++slot) {
      if (begin + slot < end) fetch(begin + slot, ahead[slot]);
    }
#pragma unroll 1
    for (int first = begin; first < end; first += kAhead) {
#pragma unroll
      for (int slot = 0; slot < kAhead; ++slot) {
        const int chunk = first + slot;
        if (chunk + 1 < end) fetch(chunk + 1, inputs[(slot + 1) % 2]);
        if (chunk < end) multiply(table, inputs[slot % 2], ahead[slot], sums);
        if (chunk + kAhead < end) fetch(chunk + kAhead, ahead[slot]);
      }
    }
  }

 private:
  __device__ __forceinline__ void fetch(int chunk, Piece (&pieces)[2 * M]) const {
    int runs[S];
#pragma unroll
    for (int i = 0; i < S; ++i) {
      const auto column = static_cast<uint32_t>(chunk * kChunk + i * kChunk / S);
      runs[i] = static_cast<int>(grid_.run.quotient(column));
    }
#pragma unroll
    for (int i = 0; i < 2 * M; ++i) pieces[i] = rows_[i].fetch(chunk, scale_dtype_, runs);
  }

  __device__ __forceinline__ void fetch(int chunk, Inputs& inputs) const {
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) {
      const Stored* from = inputs_[i / 2] + chunk * kChunk + Row::column(i % 2) - Row::column(0);
      inputs[i / 2][i % 2] = load<4>(reinterpret_cast<const uint32_t*>(from));
    }
  }

  __device__ __forceinline__ void multiply(const PairTable<Stored, kBits>& table,
                                           const Inputs& inputs, const Piece (&pieces)[2 * M],
                                           float (&sums)[M][N][4]) const {
#pragma unroll
    for (int m = 0; m < M; ++m) {
      uint64_t codes[2][S];
      pieces[2 * m].codes(codes[0]), pieces[2 * m + 1].codes(codes[1]);
#pragma unroll
      for (int part = 0; part < S; ++part) {
        float of_part[N][4] = {};
#pragma unroll
        for (int step = 0; step < 4 / S; ++step) {
          uint32_t weights[4];
#pragma unroll
          for (int i = 0; i < 4; ++i)
            weights[i] = table.levels(codes[i % 2][part], 2 * step + i / 2);
#pragma unroll
          for (int n = 0; n < N; ++n) {
            const auto& words = inputs[n][part + step / 2].item;
            mma<Stored>(of_part[n], weights, {words[step % 2 * 2], words[step % 2 * 2 + 1]});
          }
        }
#pragma unroll
        for (int i = 0; i < 4 * N; ++i) {
          const uint32_t stored = pieces[2 * m + i % 4 / 2].scales[part];
          const float scale = RowScales::value(scale_dtype_, stored) * table.unit();
          sums[m][i / 4][i % 4] = fmaf(of_part[i / 4][i % 4], scale, sums[m][i / 4][i % 4]);
        }
      }
    }
  }

  const Grid<Stored>& grid_;
  const int scale_dtype_;
  Row rows_[2 * M];
  const Stored* inputs_[N];
};

// Adds the warps' sums in a fixed order, eight rows at a time, and writes them.
template <class Stored, int M, int N>
__device__ __forceinline__ void write_tile(const float (&sums)[M][N][4], const nuq_product& product,
                                           int64_t first_output, int64_t outputs,
                                           int64_t first_row) {
  constexpr int kOutputs = 16 * M;
  static_assert(8 * kOutputs <= kThreads);
  __shared__ float of_warps[kWarps][8][kOutputs + 4];  // The padding spreads lanes over the banks.
  const int line = threadIdx.x % kWarp / 4, place = threadIdx.x % 4;
  const int row = threadIdx.x / kOutputs, column = threadIdx.x % kOutputs;
  const int64_t output = first_output + column;
#pragma unroll
  for (int n = 0; n < N; ++n) {
#pragma unroll
    for (int i = 0; i < 4 * M; ++i)
      of_warps[threadIdx.x / kWarp][2 * place + i % 2][i / 2 * 8 + line] = sums[i / 4][n][i % 4];
    __syncthreads();  // Every warp has written.
    const int64_t input = first_row + 8 * n + row;
    if (row < 8 && input < product.rows && output < outputs) {
      float sum = 0;
      for (int warp = 0; warp < kWarps; ++warp) sum += of_warps[warp][row][column];
      write_sum<Stored>(product, input, output, outputs, sum);
    }
    __syncthreads();  // The sums have been read.
  }
}

// Its 42 KiB of shared memory are within what every device gives without being asked.
template <class Stored, int kBits, class Tile>
__global__ void __launch_bounds__(kThreads, Tile::kN == 1 ? 2 : 1)
    tensor_product([[maybe_unused]] const __grid_constant__ Grid<Stored> grid,
                   [[maybe_unused]] const uint8_t* packed,
                   [[maybe_unused]] const __grid_constant__ nuq_product product) {
  if constexpr (kHasMma) {
    __shared__ typename PairTable<Stored, kBits>::Memory memory;
    const PairTable<Stored, kBits> table(grid, memory);
    const int64_t outputs = grid.row.quotient(grid.size);
    for (int64_t first_output = int64_t{blockIdx.x} * Tile::kOutputs; first_output < outputs;
         first_output += int64_t{gridDim.x} * Tile::kOutputs) {
#pragma unroll 1
      for (int64_t first_row = 0; first_row < product.rows; first_row += Tile::kRows) {
        float sums[Tile::kM][Tile::kN][4] = {};
        WarpProduct<Stored, kBits, Tile>(grid, packed, product, first_output, outputs, first_row)
            .add_up(table, sums);
        write_tile<Stored>(sums, product, first_output, outputs, first_row);
      }
    }
  }
}

}  // namespace nuq

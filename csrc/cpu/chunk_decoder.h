// Turns a chunk of packed codes into vectors of levels, without leaving the registers.
//
// Each lane of a vector reads one word of consecutive codes, and the vectors of a chunk take the
// words' first codes, their second codes, and so on.
#pragma once

#include "cpu/table.h"
#ifdef NUQ_ISA_AVX2
#include "cpu/byte_table.h"
#endif

namespace nuq::NUQ_ISA {

template <int kBits>
class ChunkDecoder {
  using V = Reals<float>;
  using I = Indices<float>;

 public:
  static constexpr int kLanes = Lanes<float>::kCount, kWordCodes = kBits <= 4 ? 8 : 4;
  static constexpr int kCodes = kLanes * kWordCodes, kBytes = kCodes * kBits / 8;
  // The last word is read whole, which reaches past the chunk.
  static constexpr int kReach = kBytes + 4;

  void set_levels(const float* levels, int count) { table_.set_levels(levels, count); }

  // Calls body(j, levels) with the j-th code of every word.
  template <class Body>
  NUQ_METHOD void decode(const uint8_t* chunk, Body body) const {
#ifdef NUQ_ISA_AVX2
    if constexpr (kBits == 4) {
      constexpr int8_t transpose[] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
      const Bytes pairs = _mm256_shuffle_epi8(
          load<Bytes>(chunk), _mm256_broadcastsi128_si256(load<__m128i>(transpose)));
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        __m256 levels[4];
        table_.levels(_mm256_srli_epi16(pairs, 4 * half) & _mm256_set1_epi8(15), levels);
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) body(2 * i + half, levels[i]);
      }
    } else
#endif
        if constexpr (kBits == 8 && kLongestPermute < 256) {
      // No register holds this table, and indices from memory need not leave a vector first.
#pragma GCC unroll 4
      for (int j = 0; j < kWordCodes; ++j) {
        V levels{};
#pragma GCC unroll 16
        for (int lane = 0; lane < kLanes; ++lane) levels[lane] = table_.level(chunk[4 * lane + j]);
        body(j, levels);
      }
    } else {
      const I words = read_words(chunk);
#pragma GCC unroll 8
      for (int j = 0; j < kWordCodes; ++j) {
        body(j, table_.level(words >> j * kBits & kMask));
      }
    }
  }

#ifdef NUQ_ISA_AVX512
  // Puts a word of a chunk at the low end of each lane.
  NUQ_INLINE I words_of(__m512i pieces) {
    constexpr int width = kWordCodes * kBits;
    if constexpr (width == 32) return bit_cast<I>(pieces);
    // Each word lies within two neighbours of the chunk's 32-bit pieces.
    using W = Lanes<float>::Words;
    const W start = W{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * width;
    const auto piece = [pieces](W at) {
      return bit_cast<W>(_mm512_permutex2var_epi32(pieces, bit_cast<__m512i>(at), pieces));
    };
    const W low = piece(start / 32) >> start % 32;
    if constexpr (32 % width == 0) return bit_cast<I>(low);
    return bit_cast<I>(low | piece((start + 31) / 32) << (32 - start % 32) % 32);
  }
#endif

 private:
#ifdef NUQ_ISA_AVX512
  // Its permutes ignore the bits above a table of 16 or more.
  static constexpr int kMask = kBits >= 4 ? -1 : (1 << kBits) - 1;
#else
  static constexpr int kMask = (1 << kBits) - 1;
#endif

  NUQ_INLINE I read_words(const uint8_t* chunk) {
    constexpr int width = kWordCodes * kBits;
    if constexpr (width == 32) return load<I>(chunk);
    if constexpr (width == 16) {
      typedef uint16_t Halves __attribute__((vector_size(kVectorBytes / 2)));
      return __builtin_convertvector(load<Halves>(chunk), I);
    }
#ifdef NUQ_ISA_AVX512
    return words_of(_mm512_maskz_loadu_epi8(~uint64_t{0} >> (64 - kBytes), chunk));
#else
    I words{};
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) {
      words[lane] = load<int32_t>(chunk + lane * width / 8) >> lane * width % 8;
    }
    return words;
#endif
  }

#ifdef NUQ_ISA_AVX2
  std::conditional_t<kBits == 4, ByteTable, Table<float, kBits>> table_;
#else
  Table<float, kBits> table_;
#endif
};

}  // namespace nuq::NUQ_ISA

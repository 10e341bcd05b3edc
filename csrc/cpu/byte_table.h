// Looks up 32 levels at a time on AVX2, whose byte shuffles are far cheaper than its float
// permutes.
#pragma once

#include "cpu/simd.h"

namespace nuq::NUQ_ISA {

using Bytes = __m256i;

NUQ_INLINE Bytes find(const int8_t* sixteen, Bytes index) {
  return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(sixteen)), index);
}

// Words from their four bytes. In each half, words[i] takes the bytes from 4 * i to 4 * i + 3.
NUQ_INLINE void join(Bytes b0, Bytes b1, Bytes b2, Bytes b3, Bytes* words) {
  const Bytes lows[] = {_mm256_unpacklo_epi8(b0, b1), _mm256_unpackhi_epi8(b0, b1)};
  const Bytes highs[] = {_mm256_unpacklo_epi8(b2, b3), _mm256_unpackhi_epi8(b2, b3)};
  for (int half = 0; half < 2; ++half) {
    words[2 * half] = _mm256_unpacklo_epi16(lows[half], highs[half]);
    words[2 * half + 1] = _mm256_unpackhi_epi16(lows[half], highs[half]);
  }
}

// At most 16 levels, as one table for each of their four bytes.
class ByteTable {
 public:
  void set_levels(const float* levels, int count) {
    for (int code = 0; code < 16; ++code) {
      const auto bits = bit_cast<uint32_t>(levels[lesser(code, count - 1)]);
      for (int i = 0; i < 4; ++i) planes_[i][code] = static_cast<int8_t>(bits >> 8 * i);
    }
  }

  // Four vectors of levels, in the order of join().
  NUQ_METHOD void levels(Bytes codes, __m256* out) const {
    Bytes words[4];
    join(find(planes_[0], codes), find(planes_[1], codes), find(planes_[2], codes),
         find(planes_[3], codes), words);
    for (int i = 0; i < 4; ++i) out[i] = bit_cast<__m256>(words[i]);
  }

  // Writes level * scale for 32 consecutive codes.
  NUQ_METHOD void decode(const uint8_t* codes, float scale, float* out) const {
    const Bytes order = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
    __m256 found[4];
    levels(_mm256_permutevar8x32_epi32(load<Bytes>(codes), order), found);
    for (int i = 0; i < 4; ++i) store(out + 8 * i, found[i] * scale);
  }

 private:
  int8_t planes_[4][16] = {};
};

}  // namespace nuq::NUQ_ISA

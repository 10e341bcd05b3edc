// Nearest rounding onto at most 16 levels, 32 values at a time, for AVX2.
//
// AVX2's float permutes and divisions are slow enough to hold the general search to twice the time
// of a copy. This one searches in bytes instead, on x / scale as a 16-bit integer. That is only
// approximate, so it declines any block with a value that lands on a threshold's own integer, about
// one block in sixty, and the general search does those.
#pragma once

#include <type_traits>

#include "cpu/byte_table.h"
#include "cpu/tiles.h"

namespace nuq::NUQ_ISA {

class ByteSearch {
 public:
  static constexpr int kBlock = 32;

  // Returns false if two thresholds are too close to have leading bytes of their own.
  bool prepare(const float* levels, const float* thresholds, int count) {
    const double extent = greater(-levels[0], levels[count - 1]);
    if (extent < 1e-20) return false;
    for (int attempt = 0; attempt < 16; ++attempt) {
      gain_ = static_cast<float>((32000 - 37 * attempt) / extent);
      if (!place(thresholds, count - 1)) continue;
      table_.set_levels(levels, count);
      return true;
    }
    return false;
  }

  // Rounds a tile whose runs start on blocks. Writes levels times the scale, or codes, and calls
  // decline(begin, end, scale) for the rest. Three short loops overlap far better than one long
  // one.
  template <class Out, class Decline>
  NUQ_METHOD void round(const Tile<float>& tile, const float* x, int64_t ahead, Out* out,
                        Decline decline) const {
    Block blocks[kTile / kBlock];
    tile.scales.for_each_run([&](int begin, int end, float scale) {
      const __m256 multiplier = _mm256_set1_ps(gain_ / scale);
      for (int b = begin / kBlock; b < end / kBlock; ++b)
        split(x + b * kBlock, multiplier, blocks[b]);
    });
    const int count = tile.count / kBlock;
    int done = 0;
    for (; done + 4 <= count; done += 4) {
      // The search touches no memory of its own, so the traffic of the other two loops goes here.
      for (int i = done * kBlock; i < (done + 4) * kBlock; i += 16) {
        prefetch(x + i, ahead);
        __builtin_prefetch(out + i, 1);
      }
      search<4>(blocks + done);
    }
    for (; done < count; ++done) search<1>(blocks + done);
    tile.scales.for_each_run([&](int begin, int end, float scale) {
      for (int b = begin / kBlock; b < end / kBlock; ++b) {
        if (__builtin_expect(blocks[b].doubtful, false)) {
          decline(b * kBlock, (b + 1) * kBlock, scale);
        } else {
          write(blocks[b].high, _mm256_set1_ps(scale), out + b * kBlock);
        }
      }
      if (end % kBlock != 0) decline(end / kBlock * kBlock, end, scale);
    });
  }

 private:
  struct Block {
    Bytes high, low;  // The search replaces `high` with the codes.
    int doubtful;
  };

  NUQ_INLINE void split(const float* x, __m256 multiplier, Block& block) {
    Bytes words[4];
    for (int i = 0; i < 4; ++i) words[i] = _mm256_cvtps_epi32(load<__m256>(x + 8 * i) * multiplier);
    const Bytes a = _mm256_packs_epi32(words[0], words[1]),
                b = _mm256_packs_epi32(words[2], words[3]);
    const Bytes low_mask = _mm256_set1_epi16(0xff);
    block.high = _mm256_packs_epi16(_mm256_srai_epi16(a, 8), _mm256_srai_epi16(b, 8));
    block.low = _mm256_packus_epi16(a & low_mask, b & low_mask) ^ _mm256_set1_epi8(-128);
    // NaN and whatever overflows have become INT32_MIN.
    const Bytes least = _mm256_min_epi32(_mm256_min_epi32(words[0], words[1]),
                                         _mm256_min_epi32(words[2], words[3]));
    block.doubtful = _mm256_movemask_epi8(_mm256_cmpeq_epi32(least, _mm256_set1_epi32(INT32_MIN)));
  }

  template <int kCount>
  NUQ_METHOD void search(Block* blocks) const {
    // A binary search on the leading byte leaves one threshold that may share it.
    Bytes codes[kCount] = {};
#pragma GCC unroll 4
    for (int step = 8; step > 0; step /= 2) {
      for (int i = 0; i < kCount; ++i) {
        const Bytes above = _mm256_cmpgt_epi8(blocks[i].high, find(high_ + step - 1, codes[i]));
        codes[i] = step == 1 ? _mm256_sub_epi8(codes[i], above)
                             : codes[i] | (above & _mm256_set1_epi8(step));
      }
    }
    for (int i = 0; i < kCount; ++i) {
      Block& block = blocks[i];
      const Bytes shares = _mm256_cmpeq_epi8(block.high, find(match_, codes[i]));
      const Bytes its_low = find(low_, codes[i]);
      block.high = _mm256_sub_epi8(codes[i], shares & _mm256_cmpgt_epi8(block.low, its_low));
      block.doubtful |= _mm256_movemask_epi8(shares & _mm256_cmpeq_epi8(block.low, its_low));
    }
  }

  NUQ_METHOD void write(Bytes code, __m256 scale, float* out) const {
    __m256 levels[4];
    table_.levels(code, levels);  // Its order undoes the one that the packing instructions left.
    for (int i = 0; i < 4; ++i) store(out + 8 * i, levels[i] * scale);
  }

  NUQ_INLINE void write(Bytes code, __m256, int32_t* out) {
    Bytes words[4];
    join(code, Bytes{}, Bytes{}, Bytes{}, words);
    for (int i = 0; i < 4; ++i) store(out + 8 * i, words[i]);
  }

  bool place(const float* thresholds, int count) {
    memset(high_, INT8_MAX, sizeof high_);
    memset(match_, INT8_MIN, sizeof match_);
    for (int i = 0; i < count; ++i) {
      const double exact = double{thresholds[i]} * gain_, whole = rint(exact);
      // A value's product is off by under 0.01, which must not carry it across a threshold.
      if (fabs(exact - whole) > 0.48) return false;
      high_[i] = match_[i] = static_cast<int8_t>(static_cast<int>(whole) >> 8);
      low_[i] = static_cast<int8_t>((static_cast<int>(whole) & 0xff) - 128);
      if (i > 0 && high_[i] == high_[i - 1]) return false;
    }
    return true;
  }

  float gain_ = 0;
  // The thresholds' bytes. Padding in high_ is never exceeded, and in match_ never matched.
  int8_t high_[32] = {}, match_[16] = {}, low_[16] = {};
  ByteTable table_;
};

}  // namespace nuq::NUQ_ISA

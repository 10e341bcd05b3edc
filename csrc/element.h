// What happens to one value, as nuq_observers/_kernels/reference.py defines it.
//
// The templates accept scalars (a CUDA thread) and compiler vectors (the CPU) alike. Everything has
// internal linkage, so that the linker cannot give one instruction set another's copy.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "nuq.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define NUQ_MEMBER __host__ __device__ __forceinline__
#else
#define NUQ_MEMBER inline __attribute__((always_inline))
#endif
#define NUQ_INLINE static NUQ_MEMBER

namespace nuq {

constexpr int kMaxLevels = 256;

template <class To, class From>
NUQ_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Both return `b` when either is NaN.
template <class V>
NUQ_INLINE V lesser(V a, V b) {
  return a < b ? a : b;
}
template <class V>
NUQ_INLINE V greater(V a, V b) {
  return a > b ? a : b;
}

// Storage types

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class Stored>
struct Format;
template <>
struct Format<float> {
  using Real = float;
  static constexpr Real kLargest = 0x1.fffffep127f;
};
template <>
struct Format<double> {
  using Real = double;
  static constexpr Real kLargest = 0x1.fffffffffffffp1023;
};
template <>
struct Format<Half> {
  using Real = float;
  static constexpr Real kLargest = 65504.0f;
};
template <>
struct Format<BFloat16> {
  using Real = float;
  static constexpr Real kLargest = 0x1.fep127f;
};

NUQ_INLINE float widen(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

NUQ_INLINE float widen(float value) { return value; }
NUQ_INLINE double widen(double value) { return value; }
NUQ_INLINE void narrow(float value, float& out) { out = value; }
NUQ_INLINE void narrow(double value, double& out) { out = value; }

NUQ_INLINE float widen(Half value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  const uint32_t magnitude = (value.bits & 0x7fffu) << 13;
  const uint32_t finite = bit_cast<uint32_t>(bit_cast<float>(magnitude) * 0x1p112f);
  const uint32_t unsigned_bits = magnitude >= 0x0f800000u ? magnitude | 0x7f800000u : finite;
  return bit_cast<float>(unsigned_bits | (value.bits & 0x8000u) << 16);
#endif
}

NUQ_INLINE void narrow(float value, BFloat16& out) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  const uint32_t rounded = (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
  out.bits = static_cast<uint16_t>(value != value ? 0x7fc0u : rounded);
}

NUQ_INLINE void narrow(float value, Half& out) {
#ifdef __CUDA_ARCH__
  out.bits = __half_as_ushort(__float2half_rn(value));
#else
  const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7fffffffu;
  // The last place of 0.5f is the step between subnormal halves, so this addition rounds them.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000u;
  const uint32_t normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
  const uint32_t rounded = magnitude < (113u << 23) ? subnormal : lesser(normal, 0x7c00u);
  out.bits = static_cast<uint16_t>((value != value ? 0x7e00u : rounded) | (bits >> 16 & 0x8000u));
#endif
}

// level * scale, ready to narrow. A scale that was rounded up must not turn 65504 into infinity.
template <class Stored, class Real>
NUQ_INLINE Real saturate(Real product) {
  constexpr Real largest = Format<Stored>::kLargest;
  return largest == Format<Half>::kLargest ? greater(-largest, lesser(largest, product)) : product;
}

// Values

// Whether a value counts in statistics: it is finite, and not an attention mask.
template <class Stored, class V>
NUQ_INLINE auto is_ordinary(V x) {
  constexpr auto largest = Format<Stored>::kLargest;
  constexpr auto mask_floor = largest / 128 * -127;
  return (x > mask_floor) & (x <= largest);
}

// A block of zeros has the scale 0. Its codes do not matter, but they must not come from 0 / 0.
template <class V>
NUQ_INLINE V divisor(V scale) {
  return scale == 0 ? V{} + 1 : scale;
}

template <class V>
NUQ_INLINE V keep_nan(V scaled, V result) {
  return scaled != scaled ? scaled : result;
}

NUQ_INLINE float just_below(float value) { return nextafterf(value, -INFINITY); }
NUQ_INLINE double just_below(double value) { return nextafter(value, -HUGE_VAL); }

// How many levels a table has, if it may be padded with repeats of its last.
NUQ_INLINE int distinct_levels(const float* levels, int count) {
  while (count > 2 && levels[count - 2] == levels[count - 1]) --count;
  return count;
}

// The level nearest zero, or the positive one of two. Ties are broken by counting from it.
NUQ_INLINE int central_level(const float* levels, int count) {
  int central = 0;
  count = distinct_levels(levels, count);
  for (int i = 1; i < count; ++i)
    central = fabsf(levels[i]) <= fabsf(levels[central]) ? i : central;
  return central;
}

// The greatest value that rounds to levels[i] rather than to levels[i + 1].
template <class Real>
NUQ_INLINE Real nearest_threshold(const float* levels, int i, int central) {
  const Real lower = levels[i], upper = levels[i + 1];
  const Real a = lower / 2, b = upper / 2, middle = a + b;
  // Knuth's two-sum: the true midpoint is middle + error.
  const Real b_part = middle - a, error = (a - (middle - b_part)) + (b - b_part);
  const bool tie_goes_up = ((i - central) & 1) != 0;
  const bool middle_goes_up = error < 0 || (error == 0 && tie_goes_up) || middle >= upper;
  return greater(middle_goes_up ? just_below(middle) : middle, lower);
}

// A value's code is the number of thresholds below it. For stochastic rounding those are the inner
// levels, and the code is that of the lower neighbour. Past the table they are infinite.
template <class Real>
NUQ_INLINE Real threshold(const float* levels, int count, int central, bool stochastic, int i) {
  if (i >= count - 1 - stochastic) return INFINITY;
  return stochastic ? levels[i + 1] : nearest_threshold<Real>(levels, i, central);
}

// The gradient passes from half the outermost gap below the table to half the gap above it.
template <class Real>
struct GradientLimits {
  NUQ_MEMBER GradientLimits(const float* levels, int count) {
    const float* top = levels + distinct_levels(levels, count) - 1;
    low = Real{levels[0]} + (Real{levels[0]} - Real{levels[1]}) / 2;
    high = Real{top[0]} + (Real{top[0]} - Real{top[-1]}) / 2;
  }

  template <class V>
  NUQ_MEMBER auto clip(V scaled) const {
    return (scaled < low) | (scaled > high);
  }

  Real low, high;
};

// Scales

template <class Real>
NUQ_INLINE Real covering_scale(Real value, Real level) {
  const Real scale = value / level;
  return value / scale > level ? -just_below(-scale) : scale;
}

// `scale`, which is not negative, on the grid of a storage type. It saturates, and never overflows.
template <class Stored, class Real>
NUQ_INLINE Real round_scale(Real scale, bool up) {
  const Real bounded = lesser<Real>(scale, Format<Stored>::kLargest);
  Stored stored;
  narrow(static_cast<float>(bounded), stored);
  stored.bits += up && widen(stored) < bounded;
  return widen(stored);
}

// max|x| / max|levels|, for values from `low` to `high` and levels from `bottom` to `top`.
// With `cover`, for stochastic rounding, both ends of the values stay within the levels.
template <class Real>
NUQ_INLINE Real scale_from_range(Real low, Real high, Real bottom, Real top, int dtype,
                                 bool cover) {
  const Real reach = greater<Real>(greater(-low, high), 0), extent = greater(-bottom, top);
  Real scale = cover ? covering_scale(reach, extent) : reach / extent;
  if (cover && high > 0 && top > 0) scale = greater(scale, covering_scale(high, top));
  if (cover && low < 0 && bottom < 0) scale = greater(scale, covering_scale(-low, -bottom));
  if (dtype == NUQ_BFLOAT16) return round_scale<BFloat16>(scale, cover);
  if (dtype == NUQ_FLOAT16) return round_scale<Half>(scale, cover);
  return lesser(scale, Format<Real>::kLargest);
}

// The bin of a value that is not zero. nuq_observers/summary.py explains the bins.
template <class Real>
NUQ_INLINE uint32_t bin_of(Real scaled, Real pivot, int mantissa_bits) {
  return bit_cast<uint32_t>(static_cast<float>(scaled - pivot)) >> (23 - mantissa_bits);
}

// Stochastic rounding

// 24 random bits from a seed and an element index, which arrives as its two 32-bit halves.
template <class U>
NUQ_INLINE U random_bits(uint64_t seed, uint32_t index_high, U index_low) {
  U h = index_low + static_cast<uint32_t>(seed);
  h = (h ^ h >> 16) * 0x21f0aaadu;
  h ^= static_cast<uint32_t>(seed >> 32) + index_high * 0x3c6ef372u;
  return (h ^ h >> 15) * 0x735a2d97u >> 8;
}

// `draw` is random_bits() converted to the type of the values.
template <class V>
NUQ_INLINE auto rounds_up(V scaled, V lower, V upper, V draw) {
  return draw * 0x1p-24f * (upper - lower) < scaled - lower;
}

// Block floating point

NUQ_INLINE float without_mantissa(float value) {
  return bit_cast<float>(bit_cast<uint32_t>(value) & 0x7f800000u);
}
NUQ_INLINE double without_mantissa(double value) {
  return bit_cast<double>(bit_cast<uint64_t>(value) & 0x7ff0000000000000u);
}

template <class Real>
NUQ_INLINE Real largest_mantissa(int64_t mant_bits) {
  return static_cast<Real>((1 << mant_bits) - 1);
}

// 2^(floor(log2(reach)) + 1 - mant_bits), and no less than the least positive number.
template <class Real>
NUQ_INLINE Real block_step(Real reach, int64_t mant_bits) {
  constexpr Real least = sizeof(Real) == 4 ? 0x1p-149 : 0x1p-1074;
  const Real lift = reach < 1 ? 0x1p64f : 1;  // A subnormal number has no exponent to read.
  const Real power = without_mantissa(reach * lift) / lift;
  return reach == 0 ? 1 : greater(power / static_cast<Real>(1 << (mant_bits - 1)), least);
}

// For magnitudes below 2^23.
template <class Real, class V>
NUQ_INLINE V nearest_integer(V size) {
  constexpr Real spaced_by_one = sizeof(Real) == 4 ? 0x1p23 : 0x1p52;
  return (size + spaced_by_one) - spaced_by_one;
}

// rounds_up(), between whole numbers.
template <class V>
NUQ_INLINE auto rounds_up_from(V lower, V size, V draw) {
  return draw * 0x1p-24f < size - lower;
}

// Rotation

constexpr int kSignsInWord = 16, kLeastRotated = 32, kLeastForTwoRounds = 512;

// The signs of the `number`th sixteen values in one pass over the part that starts at `first`.
NUQ_INLINE uint32_t sign_word(uint64_t seed, int64_t first, int pass, uint32_t number) {
  const uint32_t index_low = static_cast<uint32_t>(first) + 8 * number + pass;
  return random_bits(seed, static_cast<uint32_t>(first >> 32), index_low) >> 8;
}

// Packing: eight codes, one in each byte of a word, to and from the word's low 8 * bits bits.

NUQ_INLINE int bits_for(int64_t level_count) {
  int bits = 1;
  while ((int64_t{1} << bits) < level_count) ++bits;
  return bits;
}

NUQ_INLINE uint64_t pack_eight(uint64_t word, int bits) {
  word &= 0x0101010101010101u * ((1u << bits) - 1);
  word = (word & 0x00ff00ff00ff00ffu) | (word & 0xff00ff00ff00ff00u) >> (8 - bits);
  word = (word & 0x0000ffff0000ffffu) | (word & 0xffff0000ffff0000u) >> (16 - 2 * bits);
  return (word & 0x00000000ffffffffu) | (word & 0xffffffff00000000u) >> (32 - 4 * bits);
}

NUQ_INLINE uint64_t unpack_eight(uint64_t word, int bits) {
  const uint64_t fours = (uint64_t{1} << 4 * bits) - 1;
  const uint64_t twos = 0x0000000100000001u * ((1u << 2 * bits) - 1);
  const uint64_t ones = 0x0001000100010001u * ((1u << bits) - 1);
  word = (word & fours) | (word >> 4 * bits & fours) << 32;
  word = (word & twos) | (word >> 2 * bits & twos) << 16;
  return (word & ones) | (word >> bits & ones) << 8;
}

}  // namespace nuq

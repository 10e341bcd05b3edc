// Vector types, and the few operations that differ between instruction sets.
#pragma once

#include "element.h"

#if defined(NUQ_ISA_AVX512) || defined(NUQ_ISA_AVX2)
#include <immintrin.h>
#define NUQ_X86
#elif defined(NUQ_ISA_NEON)
#include <arm_neon.h>
#endif

#define NUQ_METHOD __attribute__((always_inline))

namespace nuq::NUQ_ISA {

#if defined(NUQ_VECTOR_BYTES)
constexpr int kVectorBytes = NUQ_VECTOR_BYTES;  // Lets tests run any width on any processor.
#elif defined(NUQ_ISA_AVX512)
constexpr int kVectorBytes = 64;
#elif defined(NUQ_ISA_AVX2)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class Real>
struct Lanes;
template <>
struct Lanes<float> {
  static constexpr int kCount = kVectorBytes / 4;
  using Index = int32_t;
  typedef float Reals __attribute__((vector_size(kVectorBytes)));
  typedef int32_t Indices __attribute__((vector_size(kVectorBytes)));
  typedef uint32_t Words __attribute__((vector_size(kVectorBytes)));
  typedef int32_t Ints __attribute__((vector_size(kVectorBytes)));
};
template <>
struct Lanes<double> {
  static constexpr int kCount = kVectorBytes / 8;
  using Index = int64_t;
  typedef double Reals __attribute__((vector_size(kVectorBytes)));
  typedef int64_t Indices __attribute__((vector_size(kVectorBytes)));
  typedef uint32_t Words __attribute__((vector_size(kVectorBytes / 2)));
  typedef int32_t Ints __attribute__((vector_size(kVectorBytes / 2)));
};
template <class Real>
using Reals = typename Lanes<Real>::Reals;
template <class Real>
using Indices = typename Lanes<Real>::Indices;

template <class T>
NUQ_INLINE T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
NUQ_INLINE void store(void* to, T value) {
  memcpy(to, &value, sizeof value);
}

template <class Real>
NUQ_INLINE Reals<Real> broadcast(Real value) {
  return value - Reals<Real>{};  // Adding zero instead would turn -0 into +0.
}

// a * b + c, fused where that is faster. Only sums of products use it: their order is free anyway.
NUQ_INLINE Reals<float> multiply_add(Reals<float> a, Reals<float> b, Reals<float> c) {
#if defined(NUQ_ISA_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(NUQ_ISA_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(NUQ_ISA_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// The address may lie beyond the tensor, as nothing is read.
template <class T>
NUQ_INLINE void prefetch(const T* from, int64_t ahead) {
  __builtin_prefetch(
      reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(from) + ahead * sizeof(T)));
}

// Reduces the lanes of a vector with `combine`, by halves.
template <class Real, class V, class Combine>
NUQ_INLINE Real reduce_lanes(V vector, Combine combine) {
  if constexpr (sizeof(V) > 16) {
    typedef Real Narrower __attribute__((vector_size(sizeof(V) / 2)));
    const char* bytes = reinterpret_cast<const char*>(&vector);
    return reduce_lanes<Real>(combine(load<Narrower>(bytes), load<Narrower>(bytes + sizeof(V) / 2)),
                              combine);
  } else if constexpr (sizeof(Real) == 4) {
    const V pairs = combine(vector, V{vector[2], vector[3], vector[0], vector[1]});
    return combine(pairs, V{pairs[1], pairs[0], pairs[3], pairs[2]})[0];
  } else {
    return combine(vector, V{vector[1], vector[0]})[0];
  }
}

// The longest table of floats that look_up() reads without leaving the vector registers.
#if defined(NUQ_ISA_AVX512)
constexpr int kLongestPermute = 256;
#else
constexpr int kLongestPermute = 32;
#endif

// table[index] in each lane, for indices below kSize. At least 32 entries must be readable.
template <int kSize, class Real>
NUQ_INLINE Reals<Real> look_up(const Real* table, Indices<Real> index) {
  using V = Reals<Real>;
  if constexpr (kSize == 1) return broadcast(table[0]);
  if constexpr (sizeof(Real) == 4) {
#if defined(NUQ_ISA_AVX512)
    const auto at = bit_cast<__m512i>(index);
    if constexpr (kSize <= 16) {
      // The form without a mask makes GCC 12 warn of an uninitialised value.
      return _mm512_maskz_permutexvar_ps(0xffff, at, load<__m512>(table));
    } else if constexpr (kSize == 32) {
      return bit_cast<V>(_mm512_permutex2var_ps(load<__m512>(table), at, load<__m512>(table + 16)));
    } else {
      constexpr int half = kSize / 2;
      return _mm512_mask_blend_ps(_mm512_test_epi32_mask(at, _mm512_set1_epi32(half)),
                                  look_up<half>(table, index), look_up<half>(table + half, index));
    }
#elif defined(NUQ_ISA_AVX2)
    const auto at = bit_cast<__m256i>(index);
    if constexpr (kSize <= 4) {
      // A permute inside each half is several times cheaper than one across them.
      const __m128 four = load<__m128>(table);
      return _mm256_permutevar_ps(_mm256_set_m128(four, four), at);
    } else if constexpr (kSize == 8) {
      return _mm256_permutevar8x32_ps(load<__m256>(table), at);
    } else if constexpr (kSize <= 32) {
      constexpr int half = kSize / 2, to_sign_bit = kSize == 16 ? 28 : 27;
      return _mm256_blendv_ps(look_up<half>(table, index), look_up<half>(table + half, index),
                              bit_cast<__m256>(_mm256_slli_epi32(at, to_sign_bit)));
    }
#elif defined(NUQ_ISA_NEON)
    const auto bytes = bit_cast<uint8x16_t>(index * 0x04040404 + 0x03020100);
    if constexpr (kSize <= 4) {
      return bit_cast<V>(vqtbl1q_u8(load<uint8x16_t>(table), bytes));
    } else if constexpr (kSize == 8) {
      return bit_cast<V>(vqtbl2q_u8(load<uint8x16x2_t>(table), bytes));
    } else if constexpr (kSize == 16) {
      return bit_cast<V>(vqtbl4q_u8(load<uint8x16x4_t>(table), bytes));
    }
#endif
  }
  V found{};
  for (int lane = 0; lane < Lanes<Real>::kCount; ++lane) found[lane] = table[index[lane]];
  return found;
}

// Conversions of whole arrays. The compiler vectorises the plain loops.

template <class Stored>
NUQ_INLINE void widen_all(const Stored* from, int count, float* to) {
  for (int i = 0; i < count; ++i) to[i] = widen(from[i]);
}

template <class Stored>
NUQ_INLINE void narrow_all(const float* from, int count, Stored* to) {
  for (int i = 0; i < count; ++i) narrow(from[i], to[i]);
}

#if defined(NUQ_X86)
NUQ_INLINE void widen_all(const Half* from, int count, float* to) {
  int i = 0;
  for (; i + 8 <= count; i += 8) store(to + i, _mm256_cvtph_ps(load<__m128i>(from + i)));
  widen_all<Half>(from + i, count - i, to + i);
}

NUQ_INLINE void narrow_all(const float* from, int count, Half* to) {
  int i = 0;
  for (; i + 8 <= count; i += 8) {
    store(to + i, _mm256_cvtps_ph(load<__m256>(from + i), _MM_FROUND_TO_NEAREST_INT));
  }
  narrow_all<Half>(from + i, count - i, to + i);
}
#elif defined(NUQ_ISA_NEON)
NUQ_INLINE void widen_all(const Half* from, int count, float* to) {
  int i = 0;
  for (; i + 4 <= count; i += 4) store(to + i, vcvt_f32_f16(load<float16x4_t>(from + i)));
  widen_all<Half>(from + i, count - i, to + i);
}

NUQ_INLINE void narrow_all(const float* from, int count, Half* to) {
  int i = 0;
  for (; i + 4 <= count; i += 4) store(to + i, vcvt_f16_f32(load<float32x4_t>(from + i)));
  narrow_all<Half>(from + i, count - i, to + i);
}
#endif

}  // namespace nuq::NUQ_ISA

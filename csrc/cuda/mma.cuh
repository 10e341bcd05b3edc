// The tensor cores' product of a 16 x 16 matrix `a` and a 16 x 8 matrix `b`, added to `c`.
//
// A lane holds parts of each. With line = lane / 4, place = lane % 4, and two neighbouring values
// of k in a word, the lower first:
//   a[i] is row line + 8 * (i % 2), from k = 2 * place + 8 * (i / 2)
//   b[i] is column line, from k = 2 * place + 8 * i
//   c[i] is row line + 8 * (i / 2), column 2 * place + i % 2
#pragma once

#include <type_traits>

#include "cuda/walk.cuh"

namespace nuq {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr bool kHasMma = false;
#else
constexpr bool kHasMma = true;
#endif

#define NUQ_MMA(type)                                                            \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                  \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// The whole warp must call it.
template <class Stored>
__device__ __forceinline__ void mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
#ifdef __CUDACC__
  if constexpr (std::is_same_v<Stored, Half>) {
    NUQ_MMA("f16");
  } else {
    NUQ_MMA("bf16");
  }
#else
  emulator::mma(c, a, b, [](uint16_t bits) { return widen(Stored{bits}); });
#endif
}

#undef NUQ_MMA

}  // namespace nuq

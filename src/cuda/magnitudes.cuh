// The larger of two magnitudes, on words that hold one FP32 value or two of 16 bits. A NaN loses to
// a number unless kKeepsNan.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/vector.cuh"
#include "numerics/floats.hpp"

namespace moefuse::cuda {

template <bool kKeepsNan>
__device__ __forceinline__ float larger_magnitude(float a, float b) {
  if constexpr (!kKeepsNan) return fmaxf(fabsf(a), fabsf(b));
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(fabsf(a)), "f"(fabsf(b)));
  return a;
}

// Value by value. `a` is 0 or an earlier result, and the signs of 16-bit results mean nothing.
template <class T, bool kKeepsNan = false>
__device__ __forceinline__ std::uint32_t larger_magnitudes(std::uint32_t a, std::uint32_t b) {
#if __CUDA_ARCH__ >= 860
#define MOEFUSE_LARGER(nan, type) \
  asm("max" nan ".xorsign.abs." type " %0, %0, %1;" : "+r"(a) : "r"(b))
#else
#define MOEFUSE_LARGER(nan, type) \
  asm("max" nan "." type " %0, %0, %1;" : "+r"(a) : "r"(b & 0x7fff7fffU))
#endif
  if constexpr (sizeof(T) != 2) {
    a = __float_as_uint(larger_magnitude<kKeepsNan>(__uint_as_float(a), __uint_as_float(b)));
  } else if constexpr (std::is_same_v<T, BFloat16> && kKeepsNan) {
    MOEFUSE_LARGER(".NaN", "bf16x2");
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    MOEFUSE_LARGER("", "bf16x2");
  } else if constexpr (kKeepsNan) {
    MOEFUSE_LARGER(".NaN", "f16x2");
  } else {
    MOEFUSE_LARGER("", "f16x2");
  }
#undef MOEFUSE_LARGER
  return a;
}

// Of such a result.
template <class T, bool kKeepsNan = false>
__device__ __forceinline__ float larger_in_word(std::uint32_t word) {
  if constexpr (sizeof(T) == 2) {
    const float2 pair = unpack_pair<T>(word);
    return larger_magnitude<kKeepsNan>(pair.x, pair.y);
  } else {
    return __uint_as_float(word);
  }
}

}  // namespace moefuse::cuda

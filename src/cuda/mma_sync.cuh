#pragma once

#include <cstdint>
#include <type_traits>

#include "numerics/floats.hpp"

namespace moefuse::cuda {

// A warp adds [16, 16] x [16, 8] to its sums. Each lane has four words of `a`, two of `b`, and four
// sums, laid out as box_sums.cuh says.
template <class T>
__device__ __forceinline__ void mma_sync(float* sums, const std::uint32_t* a,
                                         const std::uint32_t* b) {
#define MOEFUSE_MMA(type)                                                             \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<T, BFloat16>) {
    MOEFUSE_MMA("bf16");
  } else {
    MOEFUSE_MMA("f16");
  }
#undef MOEFUSE_MMA
}

}  // namespace moefuse::cuda

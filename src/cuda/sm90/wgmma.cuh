// Warpgroup matrix multiplication on boxes that TMA left in shared memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/shared_memory.cuh"
#include "cuda/sm90/ptx.cuh"
#include "cuda/tile.hpp"
#include "numerics/floats.hpp"

namespace moefuse::cuda::sm90 {

// 64 rows of 64 16-bit elements, or of 128 in FP8, under the 128-byte swizzle, whose pattern
// repeats every 8 rows.
struct alignas(1024) Box {
  std::uint16_t elements[kBoxSize][kBoxSize];
};

// One MMA takes a slice of the depth of a box: 16 elements of 16 bits, or 32 of FP8.
constexpr int kBoxSlices = 4;

// A warpgroup's 64 lines of a tile. Warp w has lines 16w to 16w + 15. Within them, values[4g + i]
// of lane l is line l / 4 + 8 (i / 2), column 8g + 2 (l % 4) + i % 2.
template <int kBoxes>
struct BoxSums {
  static constexpr int kPerBox = 32;
  float values[kBoxes * kPerBox];
};

using Accumulators = BoxSums<kTileBoxes>;

// Describes one slice of consecutive boxes, starting at `first`.
template <Contiguous kContiguous>
__device__ __forceinline__ std::uint64_t describe(const Box& first, int slice) {
  constexpr std::uint32_t kRowBytes = sizeof(Box::elements[0]);
  constexpr std::uint32_t kSliceBytes =
      kBoxSize / kBoxSlices *
      (kContiguous == Contiguous::kDepth ? sizeof(std::uint16_t) : kRowBytes);
  // Fields count 16 bytes. The step between boxes is read only when the output index is contiguous.
  constexpr std::uint32_t kBoxStep = sizeof(Box) / 16 << 16;
  constexpr std::uint64_t kEightRowStep = std::uint64_t{8 * kRowBytes / 16} << 32;
  constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62;
  const std::uint32_t start = (address_of(&first) & 0x3ffffU) / 16 + slice * (kSliceBytes / 16);
  return kSwizzle128 | kEightRowStep | (kBoxStep + start);
}

// PTX wants every accumulator spelled out, once in the instruction and once as an operand.
// clang-format off
#define MOEFUSE_REGISTERS_0 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define MOEFUSE_REGISTERS_1 \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define MOEFUSE_REGISTERS_2 \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define MOEFUSE_REGISTERS_3 \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define MOEFUSE_OPERANDS_4(i) "+f"(d[(i)]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define MOEFUSE_OPERANDS_16(i) \
  MOEFUSE_OPERANDS_4(i), MOEFUSE_OPERANDS_4((i) + 4), MOEFUSE_OPERANDS_4((i) + 8), \
  MOEFUSE_OPERANDS_4((i) + 12)
#define MOEFUSE_OPERANDS_64(i) \
  MOEFUSE_OPERANDS_16(i), MOEFUSE_OPERANDS_16((i) + 16), \
  MOEFUSE_OPERANDS_16((i) + 32), MOEFUSE_OPERANDS_16((i) + 48)
#define MOEFUSE_WGMMA_FP8(accumulate) \
  asm volatile( \
      "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3" \
      " {" MOEFUSE_REGISTERS_0 "," MOEFUSE_REGISTERS_1 "}, %64, %65, " #accumulate ", 1, 1;" \
      : MOEFUSE_OPERANDS_64(0) : "l"(a), "l"(b))
#define MOEFUSE_WGMMA_OF(type, columns, registers) \
  asm volatile( \
      "{ .reg .pred accumulate; setp.ne.b32 accumulate, %130, 0;" \
      " wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type \
      " {" registers "}, %128, %129, accumulate, 1, 1, %131, %132; }" \
      : MOEFUSE_OPERANDS_64(0), MOEFUSE_OPERANDS_64(64) \
      : "l"(a), "l"(b), "r"(static_cast<int>(accumulate)), "n"(kTransposeA), "n"(kTransposeB))
#define MOEFUSE_WGMMA(columns, registers) \
  if constexpr (kBoxes * kBoxSize == (columns)) { \
    if constexpr (std::is_same_v<T, BFloat16>) { \
      MOEFUSE_WGMMA_OF("bf16", columns, registers); \
    } else { \
      MOEFUSE_WGMMA_OF("f16", columns, registers); \
    } \
  }
// clang-format on

// Starts one slice of a times the first kBoxes boxes of b. It overwrites unless `accumulate`.
template <class T, int kBoxes, Contiguous kA, Contiguous kB>
__device__ __forceinline__ void start_mma(Accumulators& sums, const Box& a_box, const Box& b_boxes,
                                          int slice, bool accumulate) {
  constexpr int kTransposeA = kA == Contiguous::kOutput ? 1 : 0;
  constexpr int kTransposeB = kB == Contiguous::kOutput ? 1 : 0;
  const std::uint64_t a = describe<kA>(a_box, slice);
  const std::uint64_t b = describe<kB>(b_boxes, slice);
  float* d = sums.values;
  MOEFUSE_WGMMA(64, MOEFUSE_REGISTERS_0)
  MOEFUSE_WGMMA(128, MOEFUSE_REGISTERS_0 "," MOEFUSE_REGISTERS_1)
  MOEFUSE_WGMMA(192, MOEFUSE_REGISTERS_0 "," MOEFUSE_REGISTERS_1 "," MOEFUSE_REGISTERS_2)
  MOEFUSE_WGMMA(256, MOEFUSE_REGISTERS_0 "," MOEFUSE_REGISTERS_1 "," MOEFUSE_REGISTERS_2
                                         "," MOEFUSE_REGISTERS_3)
}

// Starts the whole product of a box of E4M3 with a slab of them. Both have their depth contiguous,
// the only way in which WGMMA reads FP8.
__device__ __forceinline__ void start_fp8_mmas(BoxSums<kSlabBoxes>& product, const Box& a_box,
                                               const Box& b_boxes) {
  float* d = product.values;
#pragma unroll
  for (int slice = 0; slice < kBoxSlices; ++slice) {
    const std::uint64_t a = describe<Contiguous::kDepth>(a_box, slice);
    const std::uint64_t b = describe<Contiguous::kDepth>(b_boxes, slice);
    if (slice == 0) {
      MOEFUSE_WGMMA_FP8(0);
    } else {
      MOEFUSE_WGMMA_FP8(1);
    }
  }
}

#undef MOEFUSE_WGMMA
#undef MOEFUSE_WGMMA_OF
#undef MOEFUSE_WGMMA_FP8
#undef MOEFUSE_OPERANDS_64
#undef MOEFUSE_OPERANDS_16
#undef MOEFUSE_OPERANDS_4
#undef MOEFUSE_REGISTERS_3
#undef MOEFUSE_REGISTERS_2
#undef MOEFUSE_REGISTERS_1
#undef MOEFUSE_REGISTERS_0

__device__ __forceinline__ void open_mma_group() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void close_mma_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kStillRunning>
__device__ __forceinline__ void wait_for_mma_groups() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// The compiler takes an MMA for finished when it is issued. This keeps reads of its results below
// the wait.
template <int kBoxes>
__device__ __forceinline__ void pin(BoxSums<kBoxes>& sums) {
#pragma unroll
  for (float& value : sums.values) asm volatile("" : "+f"(value)::"memory");
}

}  // namespace moefuse::cuda::sm90

// Eight 16-bit values in four registers: what one thread moves at a time.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "core/views.hpp"
#include "numerics/floats.hpp"
#include "numerics/fp8.hpp"

namespace moefuse::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffffU;

using Vector = uint4;
static_assert(sizeof(Vector) == kVectorBytes);

struct VectorPair {
  Vector first;
  Vector second;
};

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }

__device__ __forceinline__ int warp_index() { return static_cast<int>(threadIdx.x / kWarpSize); }

__device__ __forceinline__ bool in_all_lanes(bool condition) {
  return __all_sync(kAllLanes, static_cast<int>(condition)) != 0;
}

// Lane `lane`'s value. The compiler knows it for the same in all lanes, and can keep it in uniform
// registers.
template <class Value>
__device__ __forceinline__ Value from_lane(const Value& value, int lane) {
  struct Words {
    std::uint32_t all[sizeof(Value) / 4];
  };
  auto words = bit_cast<Words>(value);
#pragma unroll
  for (std::uint32_t& word : words.all) word = __shfl_sync(kAllLanes, word, lane);
  return bit_cast<Value>(words);
}

// __syncthreads() for the first kThreads of a block, while the others do something else.
template <int kThreads>
__device__ __forceinline__ void sync_first_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

template <class T>
__device__ __forceinline__ std::uint32_t pack_pair(float low, float high) {
  std::uint32_t word;
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

template <class T>
__device__ __forceinline__ float2 unpack_pair(std::uint32_t word) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000U)};
  } else {
    return {static_cast<float>(bit_cast<T>(static_cast<std::uint16_t>(word))),
            static_cast<float>(bit_cast<T>(static_cast<std::uint16_t>(word >> 16)))};
  }
}

// Four E4M3 values, x lowest.
__device__ __forceinline__ std::uint32_t pack_fp8(float4 v) {
#if __CUDA_ARCH__ >= 890
  std::uint32_t word;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      " cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w));
  return word;
#else
  // Rounded as Float4::nearest_magnitude() explains, and then scaled so that FP32's subnormals are
  // E4M3's. The code and its sign end up in byte 3.
  const auto code = [](float value) {
    float x;
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"(fabsf(value)), "f"(Float8::kLargest));
    const float pivot = fmaxf(x, 0x1.8p-6F);
    const float rounded = fmaf(pivot, 0x1p20F, -fmaf(pivot, 0x1p20F, -x));
    return (__float_as_uint(rounded * 0x1p-120F) << 4 & 0x7f000000U) |
           (__float_as_uint(value) & 0x80000000U);
  };
  return __byte_perm(__byte_perm(code(v.x), code(v.y), 0x73),
                     __byte_perm(code(v.z), code(v.w), 0x73), 0x5410);
#endif
}

// A Vector widened to FP32.
struct Floats {
  float values[kVectorElements];

  __device__ __forceinline__ float& operator[](int i) { return values[i]; }
  __device__ __forceinline__ float operator[](int i) const { return values[i]; }
};

template <class T>
__device__ __forceinline__ Floats unpack(Vector vector) {
  const float2 a = unpack_pair<T>(vector.x);
  const float2 b = unpack_pair<T>(vector.y);
  const float2 c = unpack_pair<T>(vector.z);
  const float2 d = unpack_pair<T>(vector.w);
  return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

template <class T>
__device__ __forceinline__ Vector pack(const Floats& f) {
  return {pack_pair<T>(f[0], f[1]), pack_pair<T>(f[2], f[3]), pack_pair<T>(f[4], f[5]),
          pack_pair<T>(f[6], f[7])};
}

__device__ __forceinline__ Vector* vector_at(const Matrix& matrix, int row, int column) {
  return reinterpret_cast<Vector*>(matrix.at<std::uint16_t>(row, column));
}

// For an address that came from memory, of which the compiler cannot tell.
template <class T>
__device__ __forceinline__ T* in_global(T* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// In one instruction, as a stride fits 32 bits: for up to 16-bit values, even in bytes. ptxas makes
// that of a product and a sum, but three of `mad.wide`.
template <class T, class Pointee>
__device__ __forceinline__ Pointee* rows_below(Pointee* first, unsigned rows,
                                               const Matrix& matrix) {
  using Byte = std::conditional_t<std::is_const_v<Pointee>, const char, char>;
  constexpr unsigned kInStride = sizeof(T) < 2 ? 1 : 2;
  std::uint64_t bytes;
  asm("mul.wide.u32 %0, %1, %2;"
      : "=l"(bytes)
      : "r"(rows * unsigned{sizeof(T) / kInStride}),
        "r"(static_cast<unsigned>(matrix.stride) * kInStride));
  return reinterpret_cast<Pointee*>(reinterpret_cast<Byte*>(first) + bytes);
}

// In two additions. The compiler would make one wide multiply-add of them and the distance's own
// product, and each of those holds up the MMAs of its SM for some six cycles.
template <class Pointee, class Unsigned>
__device__ __forceinline__ Pointee* bytes_after(Pointee* pointer, Unsigned distance) {
  const std::uint64_t bytes{distance};
  asm("{ .reg .b32 low, high; mov.b64 {low, high}, %0; add.cc.u32 low, low, %1;"
      " addc.u32 high, high, %2; mov.b64 %0, {low, high}; }"
      : "+l"(pointer)
      : "r"(static_cast<std::uint32_t>(bytes)), "r"(static_cast<std::uint32_t>(bytes >> 32)));
  return pointer;
}

// For data that a kernel touches once: it is first to leave L2, ahead of the GEMM's operands. The
// condition is a predicate, not a branch, so that neighbouring work can be scheduled across it.
__device__ __forceinline__ Vector load_once_if(bool condition, const Vector* source) {
  Vector v{};
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%5]; }"
      : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
      : "r"(static_cast<int>(condition)), "l"(source));
  return v;
}

// One, four or eight bytes that no kernel writes meanwhile, or zeros. One byte arrives as a word.
// L2 fetches the rest of the line.
template <class Value, int kBytes = sizeof(Value)>
__device__ __forceinline__ Value load_read_only_if(bool condition, const void* source) {
#define MOEFUSE_LOAD(what)                                                              \
  asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.L2::128B" what ", [%3]; }" \
      : "+r"(words.x), "+r"(words.y)                                                    \
      : "r"(static_cast<int>(condition)), "l"(source))
  uint2 words{};
  if constexpr (kBytes == 8) {
    MOEFUSE_LOAD(".v2.b32 {%0, %1}");
    return bit_cast<Value>(words);
  } else if constexpr (kBytes == 4) {
    MOEFUSE_LOAD(".b32 %0");
    return bit_cast<Value>(words.x);
  } else {
    MOEFUSE_LOAD(".u8 %0");
    return words.x;
  }
#undef MOEFUSE_LOAD
}

__device__ __forceinline__ void store_once_if(bool condition, Vector* target, Vector v) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %4, 0; @p st.global.cs.v4.b32 [%5], {%0, %1, %2, %3}; }" ::
          "r"(v.x),
      "r"(v.y), "r"(v.z), "r"(v.w), "r"(static_cast<int>(condition)), "l"(target));
}

// The same for data that the next kernel reads. If there is little, it then comes from L2.
__device__ __forceinline__ void store_if(bool condition, Vector* target, Vector v) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %4, 0; @p st.global.v4.b32 [%5], {%0, %1, %2, %3}; }" ::"r"(
          v.x),
      "r"(v.y), "r"(v.z), "r"(v.w), "r"(static_cast<int>(condition)), "l"(target));
}

__device__ __forceinline__ void store_once(uint2* target, uint2 v) {
  asm volatile("st.global.cs.v2.b32 [%0], {%1, %2};" ::"l"(target), "r"(v.x), "r"(v.y) : "memory");
}

__device__ __forceinline__ void store_once(std::uint8_t* target, std::uint32_t byte) {
  asm volatile("st.global.cs.u8 [%0], %1;" ::"l"(target), "r"(byte));
}

__device__ __forceinline__ void prefetch_to_l2_if(bool condition, const void* source) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p prefetch.global.L2 [%1]; }" ::"r"(
                   static_cast<int>(condition)),
               "l"(source));
}

// Adds to four consecutive floats that nobody else writes. From Hopper on, with no reply to wait
// for.
__device__ __forceinline__ void add_in_l2(float* target, float4 v) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(v.x), "f"(v.y),
               "f"(v.z), "f"(v.w)
               : "memory");
#else
  // Four scalar additions would each touch every sector.
  const float4 earlier = __ldcs(reinterpret_cast<const float4*>(target));
  store_once_if(
      true, reinterpret_cast<Vector*>(target),
      bit_cast<Vector>(float4{earlier.x + v.x, earlier.y + v.y, earlier.z + v.z, earlier.w + v.w}));
#endif
}

// Zeroes `matrix` from `first_row` on. Every one of `warps` warps calls it, with its own index.
__device__ __forceinline__ void clear_rows(const Matrix& matrix, int first_row, int warp,
                                           int warps) {
  for (int row = first_row + warp; row < matrix.rows; row += warps) {
    for (int column = lane_index() * kVectorElements; column < matrix.columns;
         column += kWarpSize * kVectorElements) {
      *vector_at(matrix, row, column) = Vector{};
    }
  }
}

// The sum over each aligned group of kLanes lanes, in all of them, in a fixed order.
template <int kLanes, class Number>
__device__ __forceinline__ Number sum_over_lanes(Number value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

}  // namespace moefuse::cuda

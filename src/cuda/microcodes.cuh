// Between FP32, the codes of MXFP8 and NVFP4 elements, and their expanded values, eight at a time.
// Expanding needs no instruction newer than Ampere's.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/vector.cuh"
#include "numerics/floats.hpp"
#include "numerics/fp8.hpp"
#include "numerics/microscale.hpp"

namespace moefuse::cuda {

// __byte_perm(), but a selector with bit 3 set gives eight copies of its byte's sign.
__device__ __forceinline__ std::uint32_t permute(std::uint32_t low, std::uint32_t high,
                                                 std::uint32_t selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
  return low;
}

// Two values that BF16 holds, as a pair of that.
__device__ __forceinline__ std::uint32_t upper_halves(float low, float high) {
  return __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
}

__device__ __forceinline__ std::uint32_t twice_in_bf16(float value) {
  return upper_halves(value, value);
}

// These four are on pairs of BF16.

__device__ __forceinline__ std::uint32_t fma_pairs(std::uint32_t a, std::uint32_t b,
                                                   std::uint32_t c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

__device__ __forceinline__ std::uint32_t multiply_pairs(std::uint32_t a, std::uint32_t b) {
  return fma_pairs(a, b, twice_in_bf16(-0.0F));
}

// x + sign max(0, slope (1 - x)): it moves only what is below 1.
__device__ __forceinline__ std::uint32_t bend_pairs(std::uint32_t x, float slope, float sign) {
  std::uint32_t below;
  asm("fma.rn.relu.bf16x2 %0, %1, %2, %3;"
      : "=r"(below)
      : "r"(x), "r"(twice_in_bf16(-slope)), "r"(twice_in_bf16(slope)));
  return fma_pairs(below, twice_in_bf16(sign), x);
}

// A NaN gives the limit.
__device__ __forceinline__ std::uint32_t limit_pairs(std::uint32_t x, float limit) {
  asm("min.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(twice_in_bf16(limit)));
  return x;
}

// The largest float16 can round up to 2^16 in E4M3, which must not become an infinity.
template <class T>
__device__ __forceinline__ Vector from_bf16(Vector v) {
  if constexpr (std::is_same_v<T, Float16>) {
    const auto convert = [](std::uint32_t word) {
      const float2 pair = unpack_pair<BFloat16>(word);
      asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(pair.y), "f"(pair.x));
      return word;
    };
    return {convert(v.x), convert(v.y), convert(v.z), convert(v.w)};
  } else {
    return v;
  }
}

// Two of eight values, and a word with their signs in bits 15 and 31.
struct SignedPair {
  float2 values;
  std::uint32_t signs;
};

// Float4's two roundings. Each gives a pair of BF16 magnitudes or rungs, whichever is asked for.
// What lies below a rung's bit is yet to be cut off. Hopper runs all but floating-point arithmetic
// at half the rate, so they use little else.

struct Nearest {
  // For values that the multiplier does not take to infinity.
  static __device__ __forceinline__ std::uint32_t magnitudes(float2 values, float multiplier,
                                                             int /*pair*/) {
    return limit_pairs(unlimited(values, multiplier), Float4::kLargest);
  }

  static __device__ __forceinline__ std::uint32_t rungs(float2 values, float multiplier,
                                                        int /*pair*/) {
    const std::uint32_t rounded = unlimited(values, multiplier) & 0x7fff7fffU;
    return bend_pairs(limit_pairs(rounded, Float4::kLargest), 0.5F, 1.0F);
  }

 private:
  static __device__ __forceinline__ std::uint32_t unlimited(float2 values, float multiplier) {
    return upper_halves(Float4::nearest_magnitude(values.x, multiplier),
                        Float4::nearest_magnitude(values.y, multiplier));
  }
};

struct Stochastic {
  std::uint32_t random[2];

  [[nodiscard]] __device__ __forceinline__ std::uint32_t magnitudes(float2 values, float multiplier,
                                                                    int pair) const {
    return bend_pairs(rungs(values, multiplier, pair) & 0x7fc07fc0U, 1.0F, -1.0F);
  }

  [[nodiscard]] __device__ __forceinline__ std::uint32_t rungs(float2 values, float multiplier,
                                                               int pair) const {
    // dp2a adds two bytes of a word, each times its own factor.
    const auto dithered = [&](float value, std::uint32_t factors) {
      const std::uint32_t rung = __float_as_uint(Float4::rung(value, multiplier));
      const std::uint32_t word = random[pair / 2];
      return __uint_as_float(pair % 2 == 0 ? __dp2a_lo(factors, word, rung)
                                           : __dp2a_hi(factors, word, rung));
    };
    const std::uint32_t both =
        upper_halves(dithered(values.x, Float4::kOwnByte | Float4::kOtherByte << 16),
                     dithered(values.y, Float4::kOtherByte | Float4::kOwnByte << 16));
    return limit_pairs(both, Float4::kLargest);
  }
};

template <class Format>
struct Codes;

template <>
struct alignas(8) Codes<Mxfp8> {
  std::uint32_t words[2];

  static __device__ __forceinline__ Codes of(const SignedPair* pairs, float multiplier,
                                             Nearest /*rounding*/) {
    const auto four = [&](float2 a, float2 b) {
      return pack_fp8({a.x * multiplier, a.y * multiplier, b.x * multiplier, b.y * multiplier});
    };
    return {{four(pairs[0].values, pairs[1].values), four(pairs[2].values, pairs[3].values)}};
  }

  static __device__ __forceinline__ std::uint32_t scale_pair(std::uint8_t scale) {
    return twice_in_bf16(static_cast<float>(PowerOfTwo{scale}));
  }

  template <class T>
  [[nodiscard]] __device__ __forceinline__ Vector expand(std::uint8_t scale) const {
    const std::uint32_t pair = scale_pair(scale);
    return expand<T>(Vector{pair, pair, pair, pair});
  }

  // With a BF16 scale for each value. One NaN makes all eight NaN, which no product can tell.
  template <class T>
  [[nodiscard]] __device__ __forceinline__ Vector expand(Vector scales) const {
    const auto carries = [](std::uint32_t word) { return (word & 0x7f7f7f7fU) + 0x01010101U; };
    const bool has_nan = ((carries(words[0]) | carries(words[1])) & 0x80808080U) != 0;
    // A code's bits, in their places in a BF16, are 2^-120 of its value.
    const std::uint32_t rebias = twice_in_bf16(has_nan ? NAN : 0x1p120F);
    const auto pair = [&](std::uint32_t word, std::uint32_t selectors, std::uint32_t scale) {
      const std::uint32_t bits = permute(word, 0, selectors) << 4 & 0x87f087f0U;
      return multiply_pairs(multiply_pairs(bits, rebias), scale);
    };
    return from_bf16<T>({pair(words[0], 0x9180, scales.x), pair(words[0], 0xb3a2, scales.y),
                         pair(words[1], 0x9180, scales.z), pair(words[1], 0xb3a2, scales.w)});
  }

  // Each in 16 bits, as which they can be transposed, and back.
  [[nodiscard]] __device__ __forceinline__ Vector widened() const {
    return {permute(words[0], 0, 0x4140), permute(words[0], 0, 0x4342),
            permute(words[1], 0, 0x4140), permute(words[1], 0, 0x4342)};
  }
  static __device__ __forceinline__ Codes narrowed(Vector v) {
    return {{permute(v.x, v.y, 0x6420), permute(v.z, v.w, 0x6420)}};
  }
};

template <>
struct Codes<Nvfp4> {
  std::uint32_t word;

  template <class Rounding>
  static __device__ __forceinline__ Codes of(const SignedPair* pairs, float multiplier,
                                             const Rounding& rounding) {
    // In bytes 1 and 3: counted from 0.5, a rung's last three bits.
    const auto two = [&](int pair) {
      return rounding.rungs(pairs[pair].values, multiplier, pair) * 4 + 0x04000400U;
    };
    // A byte each, with their signs.
    const auto four = [&](int pair) {
      return permute(two(pair), two(pair + 1), 0x7531) |
             (permute(pairs[pair].signs, pairs[pair + 1].signs, 0xfdb9) & 0x08080808U);
    };
    const std::uint32_t low = four(0);
    const std::uint32_t high = four(2);
    return {permute(low, high, 0x6420) + permute(low, high, 0x7531) * 16};
  }

  // of(...).expand(), without the codes.
  template <class T, class Rounding>
  static __device__ __forceinline__ Vector expansion_of(const SignedPair* pairs, std::uint8_t scale,
                                                        float multiplier,
                                                        const Rounding& rounding) {
    const std::uint32_t step = scale_pair(scale);
    multiplier = scale == 0 ? 0.0F : multiplier;  // or the values would overflow
    const auto two = [&](int pair) {
      return multiply_pairs(rounding.magnitudes(pairs[pair].values, multiplier, pair),
                            (pairs[pair].signs & 0x80008000U) | step);
    };
    return from_bf16<T>({two(0), two(1), two(2), two(3)});
  }

  static __device__ __forceinline__ std::uint32_t scale_pair(std::uint8_t scale) {
    return twice_in_bf16(static_cast<float>(bit_cast<Float8>(scale)));
  }

  template <class T>
  [[nodiscard]] __device__ __forceinline__ Vector expand(std::uint8_t scale) const {
    const std::uint32_t pair = scale_pair(scale);
    return expand<T>(Vector{pair, pair, pair, pair});
  }

  // The codes select the two bytes of their BF16 magnitudes from tables.
  template <class T>
  [[nodiscard]] __device__ __forceinline__ Vector expand(Vector scales) const {
    const std::uint32_t magnitudes = word & 0x77777777U;
    const auto four = [&](std::uint32_t selectors, std::uint32_t sign_selectors, uint2 own) {
      const std::uint32_t low = permute(0xc0800000U, 0xc0804000U, selectors);
      const std::uint32_t high = permute(0x3f3f3f00U, 0x40404040U, selectors) |
                                 (permute(word << 4, word, sign_selectors) & 0x80808080U);
      return uint2{multiply_pairs(permute(low, high, 0x5140), own.x),
                   multiply_pairs(permute(low, high, 0x7362), own.y)};
    };
    const uint2 first = four(magnitudes, 0x5140, {scales.x, scales.y});
    const uint2 second = four(magnitudes >> 16, 0x7362, {scales.z, scales.w});
    return from_bf16<T>({first.x, first.y, second.x, second.y});
  }
};

}  // namespace moefuse::cuda

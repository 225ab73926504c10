// E4M3, and the scale that brings a block of values into its range.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/integers.hpp"
#include "core/portability.hpp"
#include "numerics/floats.hpp"

namespace moefuse {

// Rounding is to nearest even. There is no infinity: whatever is too large becomes the largest.
struct Float8 {
  static constexpr float kLargest = 448.0F;

  std::uint8_t bits;

  Float8() = default;

  MOEFUSE_HOST_DEVICE explicit Float8(float value) {
#if __CUDA_ARCH__ >= 890
    std::uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
    bits = static_cast<std::uint8_t>(pair);
#else
    const auto wide = bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = wide & 0x7fffffffU;
    // The last place of 2^14 is 2^-9, the subnormal step: adding it rounds to that step.
    const std::uint32_t subnormal = bit_cast<std::uint32_t>(bit_cast<float>(magnitude) + 0x1p14F) -
                                    bit_cast<std::uint32_t>(0x1p14F);
    const std::uint32_t normal = (magnitude - kRebias + 0x7ffffU + ((magnitude >> 20) & 1U)) >> 20;
    std::uint32_t narrow = select_bits(magnitude < kSmallestNormal, subnormal, normal);
    narrow = select_bits(narrow >= kNan, kNan - 1, narrow) | ((wide >> 24) & 0x80U);
    bits = static_cast<std::uint8_t>(select_bits(magnitude > 0x7f800000U, kNan, narrow));
#endif
  }

  MOEFUSE_HOST_DEVICE explicit operator float() const {
#if __CUDA_ARCH__ >= 890
    std::uint32_t pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(std::uint16_t{bits}));
    return static_cast<float>(bit_cast<Float16>(static_cast<std::uint16_t>(pair)));
#else
    const std::uint32_t magnitude = bits & 0x7fU;
    const auto subnormal =
        bit_cast<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-9F);
    std::uint32_t wide = select_bits(magnitude < 8U, subnormal, (magnitude << 20) + kRebias);
    wide = select_bits(magnitude == kNan, 0x7fc00000U, wide);
    return bit_cast<float>(((bits & 0x80U) << 24) | wide);
#endif
  }

 private:
  static constexpr std::uint32_t kRebias = (127U - 7U) << 23;
  static constexpr std::uint32_t kSmallestNormal = (127U - 6U) << 23;  // as FP32 bits
  static constexpr std::uint32_t kNan = 0x7fU;
};

// A value x is kept as q = Float8(x * multiplier), and stands for q * stored.
struct BlockScale {
  float multiplier;
  float stored;

  // For values of type T, whose largest magnitude, NaNs apart, is `amax`. A NaN stays one as an
  // element. An infinity cannot, so it makes the scale NaN: saturating it would hide a divergence.
  template <class T>
  MOEFUSE_HOST_DEVICE static BlockScale of(float amax, bool power_of_two) {
    const bool is_infinite = bit_cast<std::uint32_t>(amax) == kInfinity;
    if (amax == 0.0F || is_infinite) amax = Float8::kLargest;
    BlockScale scale = power_of_two ? rounded_down(amax) : exact<T>(amax);
    if (is_infinite) scale.stored = bit_cast<float>(0x7fc00000U);
    return scale;
  }

 private:
  static constexpr std::uint32_t kInfinity = 0x7f800000U;

  template <class T>
  MOEFUSE_HOST_DEVICE static BlockScale exact(float amax) {
    // No float16 is small enough to overflow the quotient.
    constexpr float kLargestOfT = std::is_same_v<T, BFloat16> ? 0x1.fep127F : 0x1.fffffep127F;
    const float quotient = Float8::kLargest / amax;
    const float multiplier =
        bit_cast<std::uint32_t>(quotient) == kInfinity ? kLargestOfT : quotient;
    return {multiplier, 1.0F / multiplier};
  }

  // The multiplier of exact() without its mantissa, and with no division. The largest value is
  // 1.75 * 2^8, so a mantissa above 1.75 counts as the next exponent.
  MOEFUSE_HOST_DEVICE static BlockScale rounded_down(float amax) {
    const int exponent = (bit_cast<int>(amax) + 0x1fffff) >> 23;
    const int of_stored = larger(exponent - 8, 0);
    return {bit_cast<float>((254 - of_stored) << 23),
            bit_cast<float>(larger(of_stored << 23, 1 << 22))};  // 2^-127 is subnormal
  }
};

}  // namespace moefuse

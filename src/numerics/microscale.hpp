// MXFP8 and NVFP4: their elements and their scales. docs/microscaling.md defines both.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "core/integers.hpp"
#include "core/portability.hpp"
#include "numerics/floats.hpp"
#include "numerics/fp8.hpp"

namespace moefuse {

enum class Microformat { kMxfp8, kNvfp4 };

// Consecutive values of a line that are transformed, and get their random bits, together. A block
// of NVFP4 is one run, and a block of MXFP8 two.
constexpr int kRunValues = 16;
using Run = float[kRunValues];

MOEFUSE_HOST_DEVICE constexpr int block_size(Microformat format) {
  return format == Microformat::kMxfp8 ? 2 * kRunValues : kRunValues;
}

MOEFUSE_HOST_DEVICE constexpr int values_per_byte(Microformat format) {
  return format == Microformat::kMxfp8 ? 1 : 2;
}

// E8M0: 2^(bits - 127), or NaN.
struct PowerOfTwo {
  static constexpr std::uint8_t kNan = 0xff;

  std::uint8_t bits;

  MOEFUSE_HOST_DEVICE static PowerOfTwo exponent_of(float value) {
    return {static_cast<std::uint8_t>(bit_cast<std::uint32_t>(value) >> 23)};
  }

  MOEFUSE_HOST_DEVICE static bool holds(float value) {
    return value != value || value == static_cast<float>(exponent_of(value));
  }

  // What exponent_of() leaves over. It is finite and never zero, so that a sum can be divided by
  // it.
  MOEFUSE_HOST_DEVICE static float mantissa_of(float value) {
    if (fabsf(value) < FLT_MIN) return copysignf(fmaxf(fabsf(value) * 0x1p127F, 0x1p-22F), value);
    return bit_cast<float>((bit_cast<std::uint32_t>(value) & 0x807fffffU) | 0x3f800000U);
  }

  MOEFUSE_HOST_DEVICE explicit operator float() const {
    return bit_cast<float>(bits == kNan ? 0x7fc00000 : larger(bits << 23, 1 << 22));
  }
};

// E2M1. Codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and 8 is the sign. No GPU before Blackwell
// converts to it, so both roundings are made of a few multiply-adds.
//
// The *rung* of a magnitude is itself from 1 on, and below that its mean with 1. The rungs of E2M1,
// 0.5, 0.75, 1 and so on, are consecutive floats with one bit of mantissa, and end in their codes.
struct Float4 {
  static constexpr float kLargest = 6.0F;
  static constexpr int kRungPlace = 22;  // of that one bit, in FP32

  // Of |value| x multiplier, which is rounded on its own, or ties would fall otherwise. Past the
  // largest, the result is anything that is not smaller in magnitude.
  //
  // The last place of 2^22 max(x, 1.5) is E2M1's step at x. At a tie x has few bits, so that is
  // even.
  MOEFUSE_HOST_DEVICE static float nearest_magnitude(float value, float multiplier) {
    const float x = fmaf(fabsf(value), multiplier, 0.0F);
    const float pivot = fmaxf(x, 1.5F);
    return fmaf(pivot, 0x1p22F, -fmaf(pivot, 0x1p22F, -x));
  }

  // Of |value| x multiplier, not yet rounded. It is rounded stochastically by adding random bits
  // below kRungPlace, and cutting them off.
  MOEFUSE_HOST_DEVICE static float rung(float value, float multiplier) {
    const float lift = fmaf(fabsf(value), -0.5F * multiplier, 0.5F);
#ifdef __CUDA_ARCH__
    return fmaf(fabsf(value), multiplier, __saturatef(lift));
#else
    return fmaf(fabsf(value), multiplier, fmaxf(lift, 0.0F));
#endif
  }

  // Two values share two random bytes. Each has one as the first eight of its random bits, and the
  // other as the next eight, without which it would be rounded down too often.
  static constexpr std::uint32_t kOwnByte = 1U << (kRungPlace - 8);
  static constexpr std::uint32_t kOtherByte = 1U << (kRungPlace - 16);

  // Cuts off what lies below kRungPlace.
  static std::uint32_t code_of_rung(float its_rung) {
    return (bit_cast<std::uint32_t>(fminf(its_rung, kLargest)) - bit_cast<std::uint32_t>(0.5F)) >>
               kRungPlace &
           7U;
  }

  MOEFUSE_HOST_DEVICE static float value_of(std::uint32_t code) {
    const float magnitude = 0.5F * static_cast<float>(0xc8643210U >> (code & 7U) * 4 & 15U);
    return (code & 8U) != 0 ? -magnitude : magnitude;
  }

  // These two give a code without its sign. cuda/microcodes.cuh does the same on pairs.

  static std::uint32_t round_to_nearest(float value, float multiplier) {
    return code_of_rung(rung(nearest_magnitude(value, multiplier), 1.0F));
  }

  static std::uint32_t round_stochastically(float value, float multiplier, std::uint32_t own_byte,
                                            std::uint32_t other_byte) {
    const auto bits = bit_cast<std::uint32_t>(rung(value, multiplier));
    return code_of_rung(bit_cast<float>(bits + own_byte * kOwnByte + other_byte * kOtherByte));
  }
};

// Each format gives a block's scale from its largest magnitude, and from the scale what the block's
// values are multiplied by before they are rounded. Neither has an infinity, so one makes the scale
// NaN: saturating it would hide a divergence.

struct Mxfp8 {
  static constexpr Microformat kFormat = Microformat::kMxfp8;
  static constexpr bool kAmaxKeepsNan = false;  // an element can

  MOEFUSE_HOST_DEVICE explicit Mxfp8(float /*tensor_amax*/) {}

  [[nodiscard]] MOEFUSE_HOST_DEVICE static std::uint8_t scale(float amax) {
    const int least = bit_cast<int>(amax * (1.0F / Float8::kLargest));
    return least <= 1 << 22 ? 0 : (least + 0x7fffff) >> 23;  // 2^-127 is subnormal
  }

  [[nodiscard]] MOEFUSE_HOST_DEVICE static float multiplier(std::uint8_t scale) {
    return bit_cast<float>(larger(254 - scale, 1) << 23);
  }
};

class Nvfp4 {
 public:
  static constexpr Microformat kFormat = Microformat::kNvfp4;
  static constexpr bool kAmaxKeepsNan = true;

  // What element x scale must be multiplied by.
  MOEFUSE_HOST_DEVICE static float tensor_scale(float tensor_amax) { return tensor_amax / kRange; }

  Nvfp4() = default;

  MOEFUSE_HOST_DEVICE explicit Nvfp4(float tensor_amax) {
    const bool is_ordinary = tensor_amax > 0.0F && tensor_amax <= FLT_MAX;
    const float to_range = is_ordinary ? fminf(kRange / tensor_amax, FLT_MAX) : 1.0F;
    amax_to_scale_ = to_range * (1.0F / Float4::kLargest);
    from_range_ = 1.0F / to_range;
  }

  // The second term is 0, or for an infinity NaN.
  [[nodiscard]] MOEFUSE_HOST_DEVICE float unrounded_scale(float amax) const {
    return amax * amax_to_scale_ + amax * 0.0F;
  }
  [[nodiscard]] std::uint8_t scale(float amax) const { return Float8(unrounded_scale(amax)).bits; }

  [[nodiscard]] MOEFUSE_HOST_DEVICE float multiplier(std::uint8_t scale) const {
    return fminf(1.0F / (static_cast<float>(bit_cast<Float8>(scale)) * from_range_), FLT_MAX);
  }

 private:
  static constexpr float kRange = Float4::kLargest * Float8::kLargest;

  float amax_to_scale_;
  float from_range_;
};

// Calls `visit` with a value of the format's type.
template <class Visitor>
void visit_format(Microformat format, Visitor visit) {
  format == Microformat::kMxfp8 ? visit(Mxfp8(0.0F)) : visit(Nvfp4(0.0F));
}

// The factor of a product of two operands that both have NVFP4's tensor scales.
struct ProductScale {
  const float* left_amax = nullptr;
  const float* right_amax = nullptr;

  MOEFUSE_HOST_DEVICE explicit operator bool() const { return left_amax != nullptr; }

  [[nodiscard]] MOEFUSE_HOST_DEVICE float of(int expert) const {
    constexpr float kPerAmax = 1.0F / (Float4::kLargest * Float8::kLargest);
    return (left_amax[expert] * kPerAmax) * (right_amax[expert] * kPerAmax);
  }
};

}  // namespace moefuse

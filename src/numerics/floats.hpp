// The compute types and their conversions. Rounding is to nearest even, overflow gives infinity and
// NaN stays NaN. The host forms are free of branches, so that loops over them vectorise.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/portability.hpp"
#include "core/views.hpp"

namespace moefuse {

template <class To, class From>
MOEFUSE_HOST_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Compilers turn `?:` into a branch when one side does floating-point arithmetic.
MOEFUSE_HOST_DEVICE constexpr std::uint32_t select_bits(bool first, std::uint32_t a,
                                                        std::uint32_t b) {
  const std::uint32_t mask = 0U - static_cast<std::uint32_t>(first);
  return (a & mask) | (b & ~mask);
}

struct BFloat16 {
  std::uint16_t bits;

  BFloat16() = default;

  MOEFUSE_HOST_DEVICE explicit BFloat16(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const auto wide = bit_cast<std::uint32_t>(value);
    const std::uint32_t rounded = wide + 0x7fffU + ((wide >> 16) & 1U);
    const bool is_nan = (wide & 0x7fffffffU) > 0x7f800000U;
    bits = static_cast<std::uint16_t>(is_nan ? 0x7fffU : rounded >> 16);
#endif
  }

  MOEFUSE_HOST_DEVICE explicit operator float() const {
    return bit_cast<float>(static_cast<std::uint32_t>(bits) << 16);
  }
};

struct Float16 {
  std::uint16_t bits;

  Float16() = default;

  MOEFUSE_HOST_DEVICE explicit Float16(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const auto wide = bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = wide & 0x7fffffffU;
    // The last place of 0.5f is 2^-24, the subnormal step: adding it rounds to that step.
    const std::uint32_t subnormal =
        bit_cast<std::uint32_t>(bit_cast<float>(magnitude) + 0.5F) - bit_cast<std::uint32_t>(0.5F);
    const std::uint32_t normal = (magnitude - kRebias + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
    std::uint32_t narrow = select_bits(magnitude < kSmallestNormal, subnormal, normal);
    narrow = select_bits(narrow > kInfinity, kInfinity, narrow);
    narrow = select_bits(magnitude > 0x7f800000U, 0x7fffU, narrow);
    bits = static_cast<std::uint16_t>(((wide >> 16) & 0x8000U) | narrow);
#endif
  }

  MOEFUSE_HOST_DEVICE explicit operator float() const {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    const std::uint32_t magnitude = bits & 0x7fffU;
    const auto subnormal =
        bit_cast<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
    const std::uint32_t normal =
        (magnitude << 13) + select_bits(magnitude >= kInfinity, 2 * kRebias, kRebias);
    return bit_cast<float>(((bits & 0x8000U) << 16) |
                           select_bits(magnitude < 0x400U, subnormal, normal));
#endif
  }

 private:
  static constexpr std::uint32_t kRebias = (127U - 15U) << 23;
  static constexpr std::uint32_t kSmallestNormal = (127U - 14U) << 23;  // as FP32 bits
  static constexpr std::uint32_t kInfinity = 0x7c00U;
};

// Calls `visit` with a value of the type, which is float32 or one of the two above.
template <class Visitor>
MOEFUSE_HOST_DEVICE void visit_float(DType dtype, Visitor visit) {
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  if (dtype == DType::kFloat16) return visit(Float16{});
  return visit(float{});
}

}  // namespace moefuse

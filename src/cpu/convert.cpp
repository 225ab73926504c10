#include "cpu/convert.hpp"

#include <algorithm>

#include "numerics/floats.hpp"
#include "numerics/fp8.hpp"

// The loops are compiled twice, and the loader picks. Both give the same bits.
#if defined(__x86_64__) && !defined(__clang__)
#define MOEFUSE_ALSO_FOR_AVX2 [[gnu::target_clones("avx2", "default"), gnu::flatten]]
#else
#define MOEFUSE_ALSO_FOR_AVX2
#endif

namespace moefuse::cpu {

MOEFUSE_ALSO_FOR_AVX2
void widen(DType dtype, const Matrix& source, int row, Range columns, float* target) {
  visit_float(dtype, [&](auto element) {
    using T = decltype(element);
    const T* first = source.at<T>(source.row_in_data(row), columns.begin);
    std::transform(first, first + columns.size, target,
                   [](T value) { return static_cast<float>(value); });
  });
}

MOEFUSE_ALSO_FOR_AVX2
void narrow(DType dtype, const float* source, const Matrix& target, int row, Range columns) {
  visit_float(dtype, [&](auto element) {
    using T = decltype(element);
    std::transform(source, source + columns.size, target.at<T>(row, columns.begin),
                   [](float value) { return T(value); });
  });
}

MOEFUSE_ALSO_FOR_AVX2
void widen_scaled(const std::uint8_t* source, int count, float scale, float* target) {
  std::transform(source, source + count, target, [=](std::uint8_t bits) {
    return static_cast<float>(bit_cast<Float8>(bits)) * scale;
  });
}

MOEFUSE_ALSO_FOR_AVX2
void narrow_scaled(const float* source, int count, float multiplier, std::uint8_t* target) {
  std::transform(source, source + count, target,
                 [=](float value) { return Float8(value * multiplier).bits; });
}

}  // namespace moefuse::cpu

// Between part of a matrix's row, of the given type, and FP32.
#pragma once

#include <cstdint>

#include "core/views.hpp"
#include "cpu/call.hpp"

namespace moefuse::cpu {

void widen(DType dtype, const Matrix& source, int row, Range columns, float* target);
void narrow(DType dtype, const float* source, const Matrix& target, int row, Range columns);

// The same for E4M3 values that share a scale.
void widen_scaled(const std::uint8_t* source, int count, float scale, float* target);
void narrow_scaled(const float* source, int count, float multiplier, std::uint8_t* target);

}  // namespace moefuse::cpu

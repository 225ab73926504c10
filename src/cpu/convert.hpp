// Between part of a matrix's row, of the given type, and FP32.
#pragma once

#include "core/views.hpp"
#include "cpu/call.hpp"

namespace moefuse::cpu {

void widen(DType dtype, const Matrix& source, int row, Range columns, float* target);
void narrow(DType dtype, const float* source, const Matrix& target, int row, Range columns);

}  // namespace moefuse::cpu

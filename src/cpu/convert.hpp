// Between part of a matrix's row, in the compute type, and FP32.
#pragma once

#include "core/views.hpp"
#include "cpu/call.hpp"

namespace moefuse::cpu {

void widen(const Call& call, const Matrix& source, int row, Range columns, float* target);
void narrow(const Call& call, const float* source, const Matrix& target, int row, Range columns);

}  // namespace moefuse::cpu

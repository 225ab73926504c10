// The GEMM steps of layers/backend.hpp, block by block on operands widened to FP32.
#pragma once

#include "core/views.hpp"
#include "cpu/call.hpp"

namespace moefuse::cpu {

// Leaves spare rows alone.
void linear(const Call& call, const Matrix& x, const Weights& w, const Bias& bias, const Matrix& y);

void sum_outer_products(const Call& call, const Matrix& dy, const Matrix& x,
                        const WeightGradient& dw);

}  // namespace moefuse::cpu

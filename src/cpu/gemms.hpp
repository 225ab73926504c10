// The GEMM steps of layers/backend.hpp, block by block on operands widened to FP32.
#pragma once

#include "core/views.hpp"
#include "cpu/call.hpp"

namespace moefuse::cpu {

void linear(const Call& call, const Matrix& x, const ExpertMatrices& w, const Bias& bias,
            const Matrix& y);

void sum_outer_products(const Call& call, const Matrix& left, const Matrix& right,
                        const ExpertMatrices& out);

}  // namespace moefuse::cpu

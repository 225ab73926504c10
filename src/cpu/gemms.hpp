// The GEMM steps of layers/backend.hpp, block by block on operands widened to FP32. `Rows` is
// Matrix or Blocks.
#pragma once

#include "core/views.hpp"
#include "cpu/call.hpp"

namespace moefuse::cpu {

// Leaves spare rows alone.
template <class Rows>
void linear(const Call& call, const Rows& x, const Weights& w, const Bias& bias, const Matrix& y);

template <class Rows>
void sum_outer_products(const Call& call, const Rows& dy, const Rows& x, const WeightGradient& dw);

}  // namespace moefuse::cpu

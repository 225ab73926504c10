// The GEMM steps of layers/backend.hpp on Hopper, one launch each. `next_work` is a counter in
// device memory that is zero when the kernel starts.
#pragma once

#include "core/blocks.hpp"
#include "core/views.hpp"
#include "cuda/call.hpp"
#include "cuda/sm80/gemms.hpp"
#include "layers/backend.hpp"

namespace moefuse::cuda::sm90 {

void linear(const Call& call, int* next_work, const Matrix& x, const Weights& w, const Bias& bias,
            const Matrix& y);

void linear_activation(const Call& call, int* next_work, const Matrix& x, const Weights& w,
                       const Bias& bias, const ScaledActivation& activation, const Matrix& z,
                       const Matrix& h);

// Leaves dprobs in parts.
void linear_activation_backward(const Call& call, int* next_work, const Matrix& dy,
                                const Weights& w, const ScaledActivation& activation,
                                const Matrix& z, const ActivationGradients& gradients);

// `in_runs` if the operands are RowsInRuns.
void sum_outer_products(const Call& call, int* next_work, const Matrix& dy, const Matrix& x,
                        const WeightGradient& dw, bool in_runs);

// The first three in narrow tiles, but it leaves spare rows alone. `are_settled` if the plan and
// the weights have not changed since before an earlier call of this on the stream.
void multiply_narrow(const Call& call, int* next_work, const sm80::RowProduct& product,
                     bool are_settled);

// The first four in FP8.

void linear(const Call& call, int* next_work, const Blocks& x, const Weights& w, const Bias& bias,
            const Matrix& y);

void linear_activation(const Call& call, int* next_work, const Blocks& x, const Weights& w,
                       const Bias& bias, const ScaledActivation& activation, const Matrix& z,
                       const Blocks& h_rowwise);

void linear_activation_backward(const Call& call, int* next_work, const Blocks& dy,
                                const Weights& w, const ScaledActivation& activation,
                                const Matrix& z, const QuantizedActivationGradients& gradients);

void sum_outer_products(const Call& call, int* next_work, const Blocks& dy, const Blocks& x,
                        const WeightGradient& dw);

}  // namespace moefuse::cuda::sm90

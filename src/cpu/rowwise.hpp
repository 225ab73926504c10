// The steps of layers/backend.hpp that are no GEMM.
#pragma once

#include "core/views.hpp"
#include "cpu/call.hpp"
#include "layers/backend.hpp"

namespace moefuse::cpu {

void activate(const Call& call, const ScaledActivation& activation, const Matrix& z,
              const Matrix& h);

// `dh` may be gradients.h.
void activate_backward(const Call& call, const ScaledActivation& activation, const Matrix& z,
                       const Matrix& dh, const ActivationGradients& out);

void sum_rows(const Call& call, const Matrix& dy, const RowScalars& scale, const Matrix& out);

void dot_rows(const Call& call, const Matrix& dy, const Matrix& bias, const RowScalars& out);

void clear_spare_rows(const Call& call, const Matrix& matrix);

}  // namespace moefuse::cpu

// y[r] = w[e] x[r] + bias.scale[r] * bias.values[e]
#pragma once

#include "core/views.hpp"
#include "layers/backend.hpp"

namespace moefuse {

struct Linear {
  Matrix x;          // [rows, in]
  ExpertMatrices w;  // [experts, out, in]
  Bias bias;
};

// An absent gradient is not computed.
struct LinearGradients {
  Matrix dx;
  ExpertMatrices dw;
  Matrix dbias;
  RowScalars dbias_scale;
};

void linear_forward(Backend& backend, const Linear& layer, const Matrix& y);

void linear_backward(Backend& backend, const Linear& layer, const Matrix& dy,
                     const LinearGradients& gradients);

}  // namespace moefuse

// y[r] = w[e] x[r] + bias.scale[r] * bias.values[e]
#pragma once

#include "core/views.hpp"
#include "layers/backend.hpp"

namespace moefuse {

struct Linear {
  Matrix x;   // [rows, in]
  Weights w;  // [experts, out, in]
  Bias bias;
};

// An absent gradient is not computed.
struct LinearGradients {
  Matrix dx;
  WeightGradient dw[Weights::kMostParts];
  Matrix dbias;
  RowScalars dbias_scale;

  [[nodiscard]] bool has_dw() const { return dw[0] || dw[1]; }
};

void linear_forward(Backend& backend, const Linear& layer, const Matrix& y);

void linear_backward(Backend& backend, const Linear& layer, const Matrix& dy,
                     const LinearGradients& gradients);

}  // namespace moefuse

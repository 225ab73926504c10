// y[r] = w[e] x[r] + bias.scale[r] * bias.values[e]
#pragma once

#include "core/blocks.hpp"
#include "core/views.hpp"
#include "layers/backend.hpp"

namespace moefuse {

struct Linear {
  Matrix x;   // [rows, in]
  Weights w;  // [experts, out, in]
  Bias bias;
  // Under FP8 blocks or under microscaling, if present: made by forward, and read by backward for
  // x.
  Blocks x_columnwise{};
  MicroscaledTensor x_kept{};
};

// An absent gradient is not computed.
struct LinearGradients {
  Matrix dx;
  WeightGradient dw[Weights::kMostParts];
  Matrix dbias;
  RowScalars dbias_scale;
  // Under FP8 blocks or under microscaling, if present: the caller's to keep.
  Blocks dy_columnwise{};
  MicroscaledTensor dy_kept{};

  [[nodiscard]] bool has_dw() const { return dw[0] || dw[1]; }
};

class LinearForward {
 public:
  explicit LinearForward(const Linear& layer) : layer_(layer) {}

  void run(Backend& backend, const Matrix& y) const;

 private:
  const Linear& layer_;
};

class LinearBackward {
 public:
  LinearBackward(const Linear& layer, const LinearGradients& gradients)
      : layer_(layer), gradients_(gradients) {}

  void run(Backend& backend, const Matrix& dy) const;

 private:
  const Linear& layer_;
  const LinearGradients& gradients_;
};

// The part of it that is no GEMM, and so the same under every recipe.
void bias_backward(Backend& backend, const Bias& bias, const Matrix& dy,
                   const LinearGradients& gradients);

}  // namespace moefuse

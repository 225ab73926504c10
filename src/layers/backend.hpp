#pragma once

#include "core/arena.hpp"
#include "core/views.hpp"
#include "numerics/activations.hpp"

namespace moefuse {

// h = probs * f(z), row by row.
struct ScaledActivation {
  ActivationFunction function;
  GateLayout layout{};
  RowScalars probs;
};

// What the activation's backward step produces. Each may be absent.
struct ActivationGradients {
  Matrix dz;  // like z
  Matrix h;   // [rows, F], recomputed for the weight gradient of FC2
  RowScalars dprobs;
  float* dprobs_parts = nullptr;  // from Backend::take_row_sum_parts, wherever dprobs is present
};

// The steps that layers are made of, for one Batch on one device. Below, e is the expert of row r.
// Sums are FP32, in an order that depends on the shapes and counts alone, and a product is rounded
// to the compute type once, bias included. No step reads a spare row. Only the two sums over an
// expert's rows are called for an empty batch.
class Backend {
 public:
  explicit Backend(const Batch& batch) : batch_(batch) {}
  virtual ~Backend() = default;

  [[nodiscard]] const Batch& batch() const { return batch_; }

  // Scratch for summing each row over `columns` columns; null where the back end needs none.
  virtual float* take_row_sum_parts(Arena& arena, int columns) const = 0;

  // Reads the counts. Called once, before any step.
  virtual void begin() = 0;

  // y[r] = w[e] x[r] + bias. Spare rows of y become zero.
  virtual void linear(const Matrix& x, const Weights& w, const Bias& bias, const Matrix& y) = 0;

  // z as y of linear(), stored only if present, and h from the rounded z.
  virtual void linear_activation(const Matrix& x, const Weights& w, const Bias& bias,
                                 const ScaledActivation& activation, const Matrix& z,
                                 const Matrix& h) = 0;

  // Takes dh[r] = w[e] dy[r] back through the activation. Spare rows of dprobs become zero.
  virtual void linear_activation_backward(const Matrix& dy, const Weights& w,
                                          const ScaledActivation& activation, const Matrix& z,
                                          const ActivationGradients& gradients) = 0;

  // h from z, with no product.
  virtual void activate(const ScaledActivation& activation, const Matrix& z, const Matrix& h) = 0;

  // dz and dprobs from a given dh, for a batch without experts. Either may be absent.
  virtual void activate_backward(const ScaledActivation& activation, const Matrix& z,
                                 const Matrix& dh, const Matrix& dz, const RowScalars& dprobs) = 0;

  // dw[e] becomes, or gains, the sum over its rows of dy[r] x[r]^T.
  virtual void sum_outer_products(const Matrix& dy, const Matrix& x, const WeightGradient& dw) = 0;

  // out[e] = the sum over its rows of scale[r] * dy[r].
  virtual void sum_rows(const Matrix& dy, const RowScalars& scale, const Matrix& out) = 0;

  // out[r] = dy[r] . bias[e]. Spare rows of out become zero.
  virtual void dot_rows(const Matrix& dy, const Matrix& bias, const RowScalars& out) = 0;

  virtual void clear_spare_rows(const Matrix& matrix) = 0;

 private:
  Batch batch_;
};

}  // namespace moefuse

#pragma once

#include "core/arena.hpp"
#include "core/views.hpp"
#include "numerics/activations.hpp"

namespace moefuse {

// h = probs * f(z), row by row.
struct ScaledActivation {
  Activation function;
  RowScalars probs;
};

// What the activation's backward step produces. Each may be absent.
struct ActivationGradients {
  Matrix dz;  // [rows, 2F]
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
  virtual ~Backend() = default;

  // Scratch for summing each row over `columns` columns; null where the back end needs none.
  virtual float* take_row_sum_parts(Arena& arena, int columns) const = 0;

  // Reads the counts. Called once, before any step.
  virtual void begin() = 0;

  // y[r] = w[e] x[r] + bias. Spare rows of y become zero.
  virtual void linear(const Matrix& x, const ExpertMatrices& w, const Bias& bias,
                      const Matrix& y) = 0;

  // z as y of linear(), stored only if present, and h from the rounded z.
  virtual void linear_activation(const Matrix& x, const ExpertMatrices& w, const Bias& bias,
                                 const ScaledActivation& activation, const Matrix& z,
                                 const Matrix& h) = 0;

  // Takes dh[r] = w[e] dy[r] back through the activation. Spare rows of dprobs become zero.
  virtual void linear_activation_backward(const Matrix& dy, const ExpertMatrices& w,
                                          const ScaledActivation& activation, const Matrix& z,
                                          const ActivationGradients& gradients) = 0;

  // h from z, with no product.
  virtual void activate(const ScaledActivation& activation, const Matrix& z, const Matrix& h) = 0;

  // The matrix that `out` stores for e becomes the sum over its rows of left[r] right[r]^T.
  virtual void sum_outer_products(const Matrix& left, const Matrix& right,
                                  const ExpertMatrices& out) = 0;

  // out[e] = the sum over its rows of scale[r] * dy[r].
  virtual void sum_rows(const Matrix& dy, const RowScalars& scale, const Matrix& out) = 0;

  // out[r] = dy[r] . bias[e]. Spare rows of out become zero.
  virtual void dot_rows(const Matrix& dy, const Matrix& bias, const RowScalars& out) = 0;
};

}  // namespace moefuse

#include "layers/grouped_linear.hpp"

namespace moefuse {

void linear_forward(Backend& backend, const Linear& layer, const Matrix& y) {
  if (y) backend.linear(layer.x, layer.w, layer.bias, y);
}

void linear_backward(Backend& backend, const Linear& layer, const Matrix& dy,
                     const LinearGradients& gradients) {
  if (gradients.dx) backend.linear(dy, layer.w.transpose(), {}, gradients.dx);
  if (gradients.dw) {
    // (dy^T x)^T = x^T dy: a transposed gradient is the same step with its operands swapped.
    const bool swap = gradients.dw.transposed;
    backend.sum_outer_products(swap ? layer.x : dy, swap ? dy : layer.x, gradients.dw);
  }
  if (gradients.dbias) backend.sum_rows(dy, layer.bias.scale, gradients.dbias);
  if (gradients.dbias_scale) backend.dot_rows(dy, layer.bias.values, gradients.dbias_scale);
}

}  // namespace moefuse

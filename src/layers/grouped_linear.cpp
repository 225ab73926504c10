#include "layers/grouped_linear.hpp"

namespace moefuse {

void LinearForward::run(Backend& backend, const Matrix& y) const {
  if (y) backend.linear(layer_.x, layer_.w, layer_.bias, y);
}

void LinearBackward::run(Backend& backend, const Matrix& dy) const {
  if (gradients_.dx) backend.linear(dy, layer_.w.transpose(), {}, gradients_.dx);
  for (int part = 0; part < layer_.w.part_count(); ++part) {
    if (!gradients_.dw[part]) continue;
    const int outputs = layer_.w.parts[part].rows();
    backend.sum_outer_products(dy.column_slice(part * outputs, outputs, backend.batch().dtype),
                               layer_.x, gradients_.dw[part]);
  }
  bias_backward(backend, layer_.bias, dy, gradients_);
}

void bias_backward(Backend& backend, const Bias& bias, const Matrix& dy,
                   const LinearGradients& gradients) {
  if (gradients.dbias) backend.sum_rows(dy, bias.scale, gradients.dbias);
  if (gradients.dbias_scale) backend.dot_rows(dy, bias.values, gradients.dbias_scale);
}

}  // namespace moefuse

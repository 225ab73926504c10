#include "layers/grouped_linear.hpp"

namespace moefuse {

void linear_forward(Backend& backend, const Linear& layer, const Matrix& y) {
  if (y) backend.linear(layer.x, layer.w, layer.bias, y);
}

void linear_backward(Backend& backend, const Linear& layer, const Matrix& dy,
                     const LinearGradients& gradients) {
  if (gradients.dx) backend.linear(dy, layer.w.transpose(), {}, gradients.dx);
  for (int part = 0; part < layer.w.part_count(); ++part) {
    if (!gradients.dw[part]) continue;
    const int outputs = layer.w.parts[part].rows();
    backend.sum_outer_products(dy.column_slice(part * outputs, outputs, backend.batch().dtype),
                               layer.x, gradients.dw[part]);
  }
  if (gradients.dbias) backend.sum_rows(dy, layer.bias.scale, gradients.dbias);
  if (gradients.dbias_scale) backend.dot_rows(dy, layer.bias.values, gradients.dbias_scale);
}

}  // namespace moefuse

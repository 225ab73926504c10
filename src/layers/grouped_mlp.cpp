#include "layers/grouped_mlp.hpp"

namespace moefuse {

MlpForwardBuffers take_forward_buffers(Arena& arena, const Batch& batch, const Mlp& layer) {
  return {arena.take_matrix(batch, layer.expert_size())};
}

MlpBackwardBuffers take_backward_buffers(Arena& arena, const Backend& backend, const Mlp& layer,
                                         const MlpGradients& gradients) {
  const auto given_or_taken = [&](const Matrix& given, int columns) {
    return given ? given : arena.take_matrix(backend.batch(), columns);
  };
  MlpBackwardBuffers buffers;
  if (gradients.need_dz()) buffers.dz = given_or_taken(gradients.dz, layer.fc1.w.rows());
  if (gradients.need_h()) buffers.h = given_or_taken(gradients.h, layer.expert_size());
  if (gradients.dprobs) {
    buffers.dprobs = gradients.dprobs;
    buffers.dprobs_parts = backend.take_row_sum_parts(arena, layer.expert_size());
  }
  return buffers;
}

void mlp_forward(Backend& backend, const Mlp& layer, const MlpForwardBuffers& buffers,
                 const Matrix& z, const Matrix& y) {
  if (!y) return;
  backend.linear_activation(layer.fc1.x, layer.fc1.w, layer.fc1.bias, layer.activation, z,
                            buffers.h);
  linear_forward(backend, {buffers.h, layer.w2, layer.b2}, y);
}

void mlp_backward(Backend& backend, const Mlp& layer, const MlpBackwardBuffers& buffers,
                  const Matrix& z, const Matrix& dy, const MlpGradients& gradients) {
  if (buffers.dz || buffers.dprobs) {
    backend.linear_activation_backward(dy, layer.w2.transpose(), layer.activation, z, buffers);
  } else if (buffers.h) {
    backend.activate(layer.activation, z, buffers.h);
  }
  if (gradients.dz) backend.clear_spare_rows(gradients.dz);
  if (gradients.h) backend.clear_spare_rows(gradients.h);
  linear_backward(backend, {buffers.h, layer.w2, layer.b2}, dy, gradients.fc2);
  linear_backward(backend, layer.fc1, buffers.dz, gradients.fc1);
}

}  // namespace moefuse

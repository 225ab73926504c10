#include "layers/grouped_mlp.hpp"

namespace moefuse {

MlpForwardBuffers take_forward_buffers(Arena& arena, const Batch& batch, const Mlp& layer) {
  return {arena.take_matrix(batch, layer.expert_size())};
}

MlpBackwardBuffers take_backward_buffers(Arena& arena, const Batch& batch, const Backend& backend,
                                         const Mlp& layer, const MlpGradients& gradients) {
  MlpBackwardBuffers buffers;
  if (gradients.need_dz()) buffers.dz = arena.take_matrix(batch, layer.fc1.w.rows());
  if (gradients.fc2.dw) buffers.h = arena.take_matrix(batch, layer.expert_size());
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
  linear_backward(backend, {buffers.h, layer.w2, layer.b2}, dy, gradients.fc2);
  linear_backward(backend, layer.fc1, buffers.dz, gradients.fc1);
}

}  // namespace moefuse

#include "layers/grouped_mlp.hpp"

namespace moefuse {

ActivationGradients take_activation_gradients(Arena& arena, const Backend& backend,
                                              const Mlp& layer, const MlpGradients& gradients) {
  const auto given_or_taken = [&](const Matrix& given, int columns) {
    return given ? given : arena.take_matrix(backend.batch(), columns);
  };
  ActivationGradients taken;
  if (gradients.need_dz()) taken.dz = given_or_taken(gradients.dz, layer.fc1.w.rows());
  if (gradients.need_h()) taken.h = given_or_taken(gradients.h, layer.expert_size());
  if (gradients.dprobs) {
    taken.dprobs = gradients.dprobs;
    taken.dprobs_parts = backend.take_row_sum_parts(arena, layer.expert_size());
  }
  return taken;
}

MlpForward::MlpForward(Arena& arena, const Batch& batch, const Mlp& layer)
    : layer_(layer), h_(arena.take_matrix(batch, layer.expert_size())) {}

void MlpForward::run(Backend& backend, const Matrix& z, const Matrix& y) const {
  if (!y) return;
  backend.linear_activation(layer_.fc1.x, layer_.fc1.w, layer_.fc1.bias, layer_.activation, z, h_);
  backend.linear(h_, layer_.w2, layer_.b2, y);
}

MlpBackward::MlpBackward(Arena& arena, const Backend& backend, const Mlp& layer,
                         const MlpGradients& gradients)
    : layer_(layer),
      gradients_(gradients),
      activation_(take_activation_gradients(arena, backend, layer, gradients)) {}

void MlpBackward::run(Backend& backend, const Matrix& z, const Matrix& dy) const {
  if (activation_.dz || activation_.dprobs) {
    backend.linear_activation_backward(dy, layer_.w2.transpose(), layer_.activation, z,
                                       activation_);
  } else if (activation_.h) {
    backend.activate(layer_.activation, z, activation_.h);
  }
  if (gradients_.dz) backend.clear_spare_rows(gradients_.dz);
  if (gradients_.h) backend.clear_spare_rows(gradients_.h);
  const Linear fc2{activation_.h, layer_.w2, layer_.b2};
  LinearBackward(fc2, gradients_.fc2).run(backend, dy);
  LinearBackward(layer_.fc1, gradients_.fc1).run(backend, activation_.dz);
}

}  // namespace moefuse

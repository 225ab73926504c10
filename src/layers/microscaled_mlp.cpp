#include "layers/microscaled_mlp.hpp"

namespace moefuse {

MicroscaledMlpForward::MicroscaledMlpForward(Arena& arena, const Backend& backend, const Mlp& layer)
    : layer_(layer),
      h_(arena.take_matrix(backend.batch(), layer.expert_size())),
      shared_(arena.position()),
      fc1_(arena, backend, layer.fc1),
      fc2_(arena.back_to(shared_), backend, {h_, layer.w2, layer.b2}) {}

void MicroscaledMlpForward::run(Backend& backend, const Matrix& z, const Matrix& y) const {
  fc1_.run(backend, layer_.activation, z, h_);
  fc2_.run(backend, y);
}

MicroscaledMlpBackward::MicroscaledMlpBackward(Arena& arena, const Backend& backend,
                                               const Mlp& layer, const MlpGradients& gradients)
    : layer_(layer),
      needs_dh_(gradients.need_dz() || gradients.dprobs),
      activation_(take_activation_gradients(arena, backend, layer, gradients)),
      shared_(arena.position()),
      fc2_(arena, backend, {activation_.h, layer.w2, layer.b2, {}, gradients.h_kept}, gradients.fc2,
           {{needs_dh_}}),
      fc1_(arena.back_to(shared_), backend, layer.fc1, gradients.fc1) {}

void MicroscaledMlpBackward::run(Backend& backend, const Matrix& z, const Matrix& dy) const {
  if (activation_.h && !needs_dh_) backend.activate(layer_.activation, z, activation_.h);
  fc2_.run(backend, dy, [&](const Matrix& rows, const Weights& w) {
    backend.linear_activation_backward(rows, w, layer_.activation, z, activation_);
  });
  fc1_.run(backend, activation_.dz);
}

}  // namespace moefuse

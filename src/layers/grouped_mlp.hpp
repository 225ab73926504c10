// z = FC1(x), h = probs * f(z), y = FC2(h). Only z outlives the forward pass.
#pragma once

#include "core/arena.hpp"
#include "core/views.hpp"
#include "layers/backend.hpp"
#include "layers/grouped_linear.hpp"

namespace moefuse {

struct Mlp {
  Linear fc1;  // w is [experts, 2F, H], or [experts, F, H] without a gate
  ScaledActivation activation;
  Weights w2;  // [experts, H, F]
  Bias b2;

  [[nodiscard]] int expert_size() const { return w2.columns(); }
};

// An absent gradient is not computed.
struct MlpGradients {
  LinearGradients fc1;
  RowScalars dprobs;
  LinearGradients fc2;  // never with dx: the gradient of h does not leave the kernel that makes it
  Matrix dz;            // these two, if present, are the caller's to keep, and replace temporaries
  Matrix h;
  Blocks h_columnwise;  // under a recipe, one of these and its like in fc1 take their place
  MicroscaledTensor h_kept;

  [[nodiscard]] bool need_dz() const {
    return dz || fc1.dy_columnwise || fc1.dy_kept || fc1.dx || fc1.has_dw() || fc1.dbias;
  }
  [[nodiscard]] bool need_h() const { return h || h_columnwise || h_kept || fc2.has_dw(); }
  [[nodiscard]] bool need_z() const { return need_dz() || dprobs || need_h(); }
};

// As matrices: the caller's, or else from the workspace.
ActivationGradients take_activation_gradients(Arena& arena, const Backend& backend,
                                              const Mlp& layer, const MlpGradients& gradients);

// A pass takes its temporaries from the workspace when it is made.

class MlpForward {
 public:
  MlpForward(Arena& arena, const Batch& batch, const Mlp& layer);

  // z may be absent, when no backward pass will follow.
  void run(Backend& backend, const Matrix& z, const Matrix& y) const;

 private:
  const Mlp& layer_;
  Matrix h_;
};

class MlpBackward {
 public:
  MlpBackward(Arena& arena, const Backend& backend, const Mlp& layer,
              const MlpGradients& gradients);

  void run(Backend& backend, const Matrix& z, const Matrix& dy) const;

 private:
  const Mlp& layer_;
  const MlpGradients& gradients_;
  ActivationGradients activation_;
};

}  // namespace moefuse

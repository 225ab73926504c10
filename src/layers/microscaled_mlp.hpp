// The grouped MLP under MXFP8 or NVFP4. The activation is fused as in 16 bits. Its results are then
// quantized by a pass of their own: NVFP4 cannot round a value until it has seen all of its
// expert's.
//
// A pass takes its temporaries from the workspace when it is made. Its two layers share theirs.
#pragma once

#include <cstddef>

#include "core/arena.hpp"
#include "core/views.hpp"
#include "layers/backend.hpp"
#include "layers/grouped_mlp.hpp"
#include "layers/microscaled_linear.hpp"

namespace moefuse {

constexpr const char* kUnfusedMicroscalingSteps =
    "the activation is fused, and quantizing h and its gradient are passes of their own, as in "
    "every MXFP8 or NVFP4 layer";

class MicroscaledMlpForward {
 public:
  MicroscaledMlpForward(Arena& arena, const Backend& backend, const Mlp& layer);

  // z may be absent, when no backward pass will follow.
  void run(Backend& backend, const Matrix& z, const Matrix& y) const;

 private:
  const Mlp& layer_;
  Matrix h_;
  std::size_t shared_;
  MicroscaledLinearForward fc1_;
  MicroscaledLinearForward fc2_;
};

class MicroscaledMlpBackward {
 public:
  MicroscaledMlpBackward(Arena& arena, const Backend& backend, const Mlp& layer,
                         const MlpGradients& gradients);

  void run(Backend& backend, const Matrix& z, const Matrix& dy) const;

 private:
  const Mlp& layer_;
  bool needs_dh_;
  ActivationGradients activation_;
  std::size_t shared_;
  MicroscaledLinearBackward fc2_;
  MicroscaledLinearBackward fc1_;
};

}  // namespace moefuse

// The grouped MLP under the FP8 block recipe. h and dz leave the GEMMs that make them as blocks,
// where the back end and the gate's layout allow.
//
// A pass takes its temporaries from the workspace when it is made.
#pragma once

#include "core/arena.hpp"
#include "core/blocks.hpp"
#include "core/views.hpp"
#include "layers/backend.hpp"
#include "layers/fp8_linear.hpp"
#include "layers/fp8_weights.hpp"
#include "layers/grouped_mlp.hpp"

namespace moefuse {

// What the kernels or the gate's layout keep out of the GEMMs' epilogues, and why. Empty if
// nothing.
const char* unfused_fp8_steps(const Backend& backend, const Mlp& layer);

class Fp8MlpForward {
 public:
  Fp8MlpForward(Arena& arena, Backend& backend, const Mlp& layer);

  // z may be absent, when no backward pass will follow.
  void run(Backend& backend, const Matrix& z, const Matrix& y) const;

 private:
  const Mlp& layer_;
  Fp8LinearForward fc1_;
  Blocks h_rowwise_;
  Fp8Weights w2_;
  Matrix z_;  // only where the activation is a step of its own
  Matrix h_;  // only where quantizing it is
};

class Fp8MlpBackward {
 public:
  Fp8MlpBackward(Arena& arena, Backend& backend, const Mlp& layer, const MlpGradients& gradients);

  void run(Backend& backend, const Matrix& z, const Matrix& dy) const;

 private:
  const Mlp& layer_;
  const MlpGradients& gradients_;
  Fp8LinearBackward fc1_;
  BlockCopies dy_;
  Blocks h_columnwise_;
  Fp8Weights transposed_w2_;
  QuantizedActivationGradients activation_;
};

}  // namespace moefuse

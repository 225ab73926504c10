// The grouped MLP under the FP8 block recipe. h and dz leave the GEMMs that make them as blocks.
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

// What the gate's layout keeps out of the GEMMs' epilogues, and why. Empty if nothing.
const char* unfused_fp8_steps(const Mlp& layer);

class Fp8MlpForward {
 public:
  Fp8MlpForward(Arena& arena, const Batch& batch, const Mlp& layer);

  // z may be absent, when no backward pass will follow.
  void run(Backend& backend, const Matrix& z, const Matrix& y) const;

 private:
  const Mlp& layer_;
  Fp8LinearForward fc1_;
  Blocks h_rowwise_;
  Fp8Weights w2_;
  Matrix z_;  // these two only where the activation is a step of its own
  Matrix h_;
};

class Fp8MlpBackward {
 public:
  Fp8MlpBackward(Arena& arena, const Backend& backend, const Mlp& layer,
                 const MlpGradients& gradients);

  void run(Backend& backend, const Matrix& z, const Matrix& dy) const;

 private:
  const Mlp& layer_;
  const MlpGradients& gradients_;
  Fp8LinearBackward fc1_;
  BlockCopies dy_;
  Fp8Weights transposed_w2_;
  QuantizedActivationGradients activation_;
  Matrix h_;  // only where h is wanted and dh is not, so that no GEMM makes it
};

}  // namespace moefuse

// The grouped linear layer under the FP8 block recipe. A GEMM needs blocks that run along its sum:
// rowwise copies of x and dy for y and dx, and columnwise ones for dw. Each pair comes from one
// read.
//
// A pass takes its temporaries from the workspace when it is made.
#pragma once

#include "core/arena.hpp"
#include "core/blocks.hpp"
#include "core/views.hpp"
#include "layers/backend.hpp"
#include "layers/fp8_weights.hpp"
#include "layers/grouped_linear.hpp"

namespace moefuse {

class Fp8LinearForward {
 public:
  Fp8LinearForward(Arena& arena, Backend& backend, const Linear& layer);

  void run(Backend& backend, const Matrix& y) const;

  // The same, with the activation fused.
  void run(Backend& backend, const ScaledActivation& activation, const Matrix& z,
           const QuantizedActivation& h) const;

 private:
  Linear layer_;
  BlockCopies x_;
  Fp8Weights w_;
};

class Fp8LinearBackward {
 public:
  Fp8LinearBackward(Arena& arena, Backend& backend, const Linear& layer,
                    const LinearGradients& gradients);

  // The copies of dy that the gradients need. The parts of the weights each begin a block.
  [[nodiscard]] const BlockCopies& dy_blocks() const { return dy_; }

  void run(Backend& backend, const Matrix& dy) const;

  // For a caller that has filled dy_blocks(). Only the bias's gradients read `dy`.
  void run_on_blocks(Backend& backend, const Matrix& dy) const;

 private:
  Linear layer_;
  LinearGradients gradients_;
  BlockCopies dy_;
  Blocks x_made_here_;
  Fp8Weights transposed_w_;
};

}  // namespace moefuse

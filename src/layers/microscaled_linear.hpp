// The grouped linear layer under MXFP8 or NVFP4: the 16-bit layer's products, on operands that have
// been through the format. Blocks run along each product's sum, so x, dy and w each have two
// copies.
//
// A pass takes its temporaries from the workspace when it is made.
#pragma once

#include <optional>

#include "core/arena.hpp"
#include "core/views.hpp"
#include "layers/backend.hpp"
#include "layers/grouped_linear.hpp"
#include "layers/microscaled_operands.hpp"

namespace moefuse {

class MicroscaledLinearForward {
 public:
  MicroscaledLinearForward(Arena& arena, const Backend& backend, const Linear& layer);

  void run(Backend& backend, const Matrix& y) const;

  // The same, with the activation fused.
  void run(Backend& backend, const ScaledActivation& activation, const Matrix& z,
           const Matrix& h) const;

 private:
  Linear layer_;
  MicroscaledRows x_;
  MicroscaledWeights w_;
};

// A weight gradient from two kept copies.
class MicroscaledWeightGradient {
 public:
  MicroscaledWeightGradient(Arena& arena, const Batch& batch, const MicroscaledTensor& dy,
                            const MicroscaledTensor& x);

  void run(Backend& backend, const WeightGradient& dw) const;

 private:
  MicroscaledRows dy_;
  MicroscaledRows x_;
};

class MicroscaledLinearBackward {
 public:
  // For the second layer of an MLP. Its input's gradient goes on through the activation, which also
  // makes that input anew. So x_kept is then a result.
  struct AfterActivation {
    bool needs_dx;
  };

  MicroscaledLinearBackward(Arena& arena, const Backend& backend, const Linear& layer,
                            const LinearGradients& gradients,
                            std::optional<AfterActivation> second = {});

  void run(Backend& backend, const Matrix& dy) const;

  // The same, with input_gradient(dy, w) to make the product w[e] dy[r] and do what it likes with
  // it.
  template <class InputGradient>
  void run(Backend& backend, const Matrix& dy, InputGradient input_gradient) const {
    dy_.make_from(backend, dy);
    if (dy_.rowwise()) input_gradient(dy_.rowwise(), transposed_w_.prepare(backend));
    finish(backend, dy);
  }

 private:
  void finish(Backend& backend, const Matrix& dy) const;

  Linear layer_;
  LinearGradients gradients_;
  bool restores_x_;
  MicroscaledRows dy_;
  MicroscaledRows x_;
  MicroscaledWeights transposed_w_;
};

}  // namespace moefuse

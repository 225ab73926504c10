// The routed layer: a grouped MLP, under any recipe, between a sort and a combine. That MLP reads x
// and dy where they lie, gathered. Its y and dx have a row for each slot, and are temporaries.
//
// Sorting is cheap and always comes out the same, so the backward pass does it again. Only z
// outlives the forward pass.
//
// A pass takes its temporaries from the workspace when it is made.
#pragma once

#include "core/arena.hpp"
#include "core/views.hpp"
#include "layers/backend.hpp"
#include "layers/grouped_mlp.hpp"
#include "layers/routing.hpp"

namespace moefuse {

struct RoutedMlp {
  Mlp experts;  // whose x has a row for each token, and which has no scales for its rows
  Slots slots;
};

struct RoutedMlpGradients {
  MlpGradients experts;  // likewise
  SlotValues dprobs;

  [[nodiscard]] bool need_z() const { return experts.need_z() || dprobs; }
};

// What both passes share. grouped() is the layer on sorted rows, of which the caller makes the
// recipe's own pass: the `steps` below.
class RoutedPass {
 public:
  RoutedPass(Arena& arena, const Batch& batch, const RoutedMlp& layer);

  [[nodiscard]] const Routing& routing() const { return routing_; }
  [[nodiscard]] const Mlp& grouped() const { return grouped_; }

 protected:
  [[nodiscard]] Matrix gathered(Matrix of_tokens) const;

 private:
  Routing routing_;
  Mlp grouped_;
};

class RoutedForward : public RoutedPass {
 public:
  RoutedForward(Arena& arena, const Batch& batch, const RoutedMlp& layer);

  // z may be absent, when no backward pass will follow.
  template <class Steps>
  void run(Backend& backend, const Steps& steps, const Matrix& z, const Matrix& y) const {
    steps.run(backend, z, y_of_rows_);
    if (y) backend.combine(routing(), y_of_rows_, y);
  }

 private:
  Matrix y_of_rows_;
};

class RoutedBackward : public RoutedPass {
 public:
  RoutedBackward(Arena& arena, const Batch& batch, const RoutedMlp& layer,
                 const RoutedMlpGradients& gradients);

  [[nodiscard]] const MlpGradients& grouped_gradients() const { return of_rows_; }

  template <class Steps>
  void run(Backend& backend, const Steps& steps, const Matrix& z, const Matrix& dy) const {
    steps.run(backend, z, gathered(dy));
    finish(backend);
  }

 private:
  void finish(Backend& backend) const;

  const RoutedMlpGradients& gradients_;
  MlpGradients of_rows_;
};

}  // namespace moefuse

// The layers' arguments, checked and turned into views. Nothing below the API checks them again.
#pragma once

#include "api/tensor_reader.hpp"
#include "core/views.hpp"
#include "layers/grouped_linear.hpp"
#include "layers/grouped_mlp.hpp"
#include "layers/routed_mlp.hpp"
#include "moefuse/moefuse.h"

namespace moefuse::api {

class LinearArguments {
 public:
  explicit LinearArguments(const moefuse_linear& source);

  [[nodiscard]] const Batch& batch() const { return batch_; }
  [[nodiscard]] const Linear& layer() const { return layer_; }

  // y or dy.
  [[nodiscard]] Matrix output(const Argument& argument) const;
  [[nodiscard]] LinearGradients gradients(const moefuse_linear_gradients& wanted) const;

 private:
  const moefuse_linear& source_;
  TensorReader reader_;
  Extent experts_{"E", 0};
  Extent in_{"in", 0};
  Extent out_{"out", 0};
  Batch batch_;
  Linear layer_;
};

struct WeightGradientArguments {
  explicit WeightGradientArguments(const moefuse_weight_gradient& source);

  Batch batch;
  Matrix x;
  Matrix dy;
  Blocks x_blocks;  // one of these two pairs in place of the matrices, if the batch has a recipe
  Blocks dy_blocks;
  MicroscaledTensor x_kept;
  MicroscaledTensor dy_kept;
  WeightGradient dw;

 private:
  void read_matrices(const moefuse_weight_gradient& source, Extent experts);
  void read_blocks(const moefuse_weight_gradient& source, Extent experts);
};

class ActivationArguments {
 public:
  explicit ActivationArguments(const moefuse_scaled_activation& source);

  [[nodiscard]] const Batch& batch() const { return reader_.batch_without_experts(); }
  [[nodiscard]] const ScaledActivation& activation() const { return activation_; }
  [[nodiscard]] const Matrix& x() const { return x_; }

  // y or dy.
  [[nodiscard]] Matrix output(const Argument& argument) const;
  // dz and dprobs.
  [[nodiscard]] ActivationGradients gradients(
      const moefuse_scaled_activation_gradients& wanted) const;

 private:
  const moefuse_scaled_activation& source_;
  TensorReader reader_;
  Extent expert_size_{"F", 0};
  Extent z_width_{};
  ScaledActivation activation_;
  Matrix x_;
};

// What the grouped and the routed MLP share: all but the rows' counts, scales and blocks.
class ExpertArguments {
 public:
  [[nodiscard]] const Batch& batch() const { return batch_; }

  // y or dy.
  [[nodiscard]] Matrix output(const Argument& argument) const;
  [[nodiscard]] Matrix z(const moefuse_tensor* z, bool needed) const;

 protected:
  explicit ExpertArguments(const moefuse_mlp& source);

  [[nodiscard]] MlpGradients shared_gradients(const moefuse_mlp_gradients& wanted) const;

  const moefuse_mlp& source_;
  TensorReader reader_;
  Extent experts_{"E", 0};
  Extent hidden_{"H", 0};
  Extent expert_size_{"F", 0};
  Extent z_width_{};
  Extent w1_rows_{};
  Batch batch_;
  Mlp layer_{};
};

class MlpArguments : public ExpertArguments {
 public:
  explicit MlpArguments(const moefuse_mlp& source);

  [[nodiscard]] const Mlp& layer() const { return layer_; }
  [[nodiscard]] MlpGradients gradients(const moefuse_mlp_gradients& wanted) const;
};

class MoeArguments : public ExpertArguments {
 public:
  explicit MoeArguments(const moefuse_moe& source);

  [[nodiscard]] RoutedMlp layer() const { return {layer_, slots_}; }
  [[nodiscard]] RoutedMlpGradients gradients(const moefuse_mlp_gradients& wanted) const;

  void check_host_ids() const { reader_.check_host_ids(slots_); }

 private:
  Slots slots_;
};

}  // namespace moefuse::api

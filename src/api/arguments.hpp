// The layers' arguments, checked and turned into views. Nothing below the API checks them again.
#pragma once

#include "api/tensor_reader.hpp"
#include "core/views.hpp"
#include "layers/grouped_linear.hpp"
#include "layers/grouped_mlp.hpp"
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

class MlpArguments {
 public:
  explicit MlpArguments(const moefuse_mlp& source);

  [[nodiscard]] const Batch& batch() const { return batch_; }
  [[nodiscard]] const Mlp& layer() const { return layer_; }

  // y or dy.
  [[nodiscard]] Matrix output(const Argument& argument) const;
  [[nodiscard]] Matrix z(const moefuse_tensor* z, bool needed) const;
  [[nodiscard]] MlpGradients gradients(const moefuse_mlp_gradients& wanted) const;

 private:
  const moefuse_mlp& source_;
  TensorReader reader_;
  Extent experts_{"E", 0};
  Extent hidden_{"H", 0};
  Extent expert_size_{"F", 0};
  Extent gated_size_{"2F", 0};
  Batch batch_;
  Mlp layer_{};
};

}  // namespace moefuse::api

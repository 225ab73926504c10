#include "api/arguments.hpp"

#include <cmath>

#include "core/error.hpp"

namespace moefuse::api {
namespace {

Bias read_bias(const TensorReader& reader, const Argument& values, const moefuse_tensor& scale,
               Extent experts, Extent columns) {
  const Argument scale_argument{"bias_scale", scale};
  if (scale_argument.present() && !values.present()) {
    fail(Fault::kValue, "bias_scale: expected ", values.name, " for it to scale, got none");
  }
  return {reader.matrix(values, experts, columns), reader.row_scalars(scale_argument)};
}

GateLayout read_gate_layout(int interleave, int expert_size) {
  if (interleave == 0) return {expert_size};
  const bool whole_vectors =
      interleave > 0 && interleave % kVectorElements == 0 && expert_size % interleave == 0;
  if (interleave != 1 && !whole_vectors) {
    fail(Fault::kValue, "activation: expected an interleave of 1, or a multiple of ",
         kVectorElements, " that divides F = ", expert_size, ", got ", interleave);
  }
  return {interleave};
}

Activation read_activation(const moefuse_activation& source, int expert_size) {
  const GateLayout layout = read_gate_layout(source.interleave, expert_size);
  if (source.kind == MOEFUSE_SWIGLU) return {ActivationKind::kSwiGlu, layout, {}};
  if (source.kind != MOEFUSE_CLAMPED_GEGLU) {
    fail(Fault::kValue, "activation: expected a moefuse_activation_kind, got ", source.kind);
  }
  if (!(source.limit > 0.0F) || !std::isfinite(source.alpha) || !std::isfinite(source.offset)) {
    fail(Fault::kValue, "activation: expected a positive limit and a finite alpha and offset, got ",
         source.limit, ", ", source.alpha, " and ", source.offset);
  }
  return {ActivationKind::kClampedGeGlu, layout, {source.limit, source.alpha, source.offset}};
}

// A gradient, once it is known to go with its input.
Argument gradient_of(const Argument& input, const char* name, const moefuse_tensor& tensor) {
  const Argument gradient{name, tensor};
  require_input_of(gradient, input);
  return gradient;
}

}  // namespace

LinearArguments::LinearArguments(const moefuse_linear& source)
    : source_(source), reader_(source.x) {
  const Argument x{"x", source.x};
  const Argument w{"w", source.w};
  require_rank(w, 3, "[E, out, in]");
  experts_.size = read_expert_count(w);
  in_.size = read_width(x, 1, "its width");
  out_.size = read_width(w, 1, "out");
  layer_ = {reader_.matrix(x, reader_.rows(), in_), reader_.weights(w, experts_, out_, in_),
            read_bias(reader_, {"bias", source.bias}, source.bias_scale, experts_, out_)};
  batch_ = reader_.batch(source.counts, experts_);
}

Matrix LinearArguments::output(const Argument& argument) const {
  require_rank(argument, 2, "[R, out]");
  return reader_.matrix(argument, reader_.rows(), out_);
}

LinearGradients LinearArguments::gradients(const moefuse_linear_gradients& wanted) const {
  const Argument bias = gradient_of({"bias", source_.bias}, "gradient of bias", wanted.bias);
  const Argument bias_scale =
      gradient_of({"bias_scale", source_.bias_scale}, "gradient of bias_scale", wanted.bias_scale);
  return {reader_.matrix({"gradient of x", wanted.x}, reader_.rows(), in_),
          reader_.weights({"gradient of w", wanted.w}, experts_, out_, in_),
          reader_.matrix(bias, experts_, out_), reader_.row_scalars(bias_scale)};
}

MlpArguments::MlpArguments(const moefuse_mlp& source) : source_(source), reader_(source.x) {
  const Argument x{"x", source.x};
  const Argument w1{"w1", source.w1};
  const Argument w2{"w2", source.w2};
  require_rank(w1, 3, "[E, 2F, H]");
  require_rank(w2, 3, "[E, H, F]");
  experts_.size = read_expert_count(w1);
  hidden_.size = read_width(x, 1, "H");
  expert_size_.size = read_width(w2, 2, "F");
  gated_size_.size = 2 * expert_size_.size;

  // F comes from w2, so a fault in w2 is reported before w1 is measured against it.
  layer_.w2 = reader_.weights(w2, experts_, hidden_, expert_size_);
  layer_.b2 = read_bias(reader_, {"b2", source.b2}, source.bias_scale, experts_, hidden_);
  layer_.fc1 = {reader_.matrix(x, reader_.rows(), hidden_),
                reader_.weights(w1, experts_, gated_size_, hidden_),
                {reader_.matrix({"b1", source.b1}, experts_, gated_size_), {}}};
  layer_.activation = {read_activation(source.activation, expert_size_.size),
                       reader_.row_scalars({"probs", source.probs})};
  batch_ = reader_.batch(source.counts, experts_);
}

Matrix MlpArguments::output(const Argument& argument) const {
  require_rank(argument, 2, "[R, H]");
  return reader_.matrix(argument, reader_.rows(), hidden_);
}

Matrix MlpArguments::z(const moefuse_tensor* z, bool needed) const {
  const moefuse_tensor absent{};
  const Argument argument{"z", z != nullptr ? *z : absent};
  if (needed) require_rank(argument, 2, "[R, 2F]");
  return reader_.matrix(argument, reader_.rows(), gated_size_);
}

MlpGradients MlpArguments::gradients(const moefuse_mlp_gradients& wanted) const {
  const Argument probs = gradient_of({"probs", source_.probs}, "gradient of probs", wanted.probs);
  const Argument b1 = gradient_of({"b1", source_.b1}, "gradient of b1", wanted.b1);
  const Argument b2 = gradient_of({"b2", source_.b2}, "gradient of b2", wanted.b2);
  const Argument bias_scale =
      gradient_of({"bias_scale", source_.bias_scale}, "gradient of bias_scale", wanted.bias_scale);

  MlpGradients gradients;
  gradients.fc1.dx = reader_.matrix({"gradient of x", wanted.x}, reader_.rows(), hidden_);
  gradients.fc1.dw = reader_.weights({"gradient of w1", wanted.w1}, experts_, gated_size_, hidden_);
  gradients.fc1.dbias = reader_.matrix(b1, experts_, gated_size_);
  gradients.dprobs = reader_.row_scalars(probs);
  gradients.fc2.dw =
      reader_.weights({"gradient of w2", wanted.w2}, experts_, hidden_, expert_size_);
  gradients.fc2.dbias = reader_.matrix(b2, experts_, hidden_);
  gradients.fc2.dbias_scale = reader_.row_scalars(bias_scale);
  return gradients;
}

}  // namespace moefuse::api

#include "api/arguments.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <initializer_list>

#include "core/error.hpp"

namespace moefuse::api {
namespace {

RowScalars read_bias_scale(const TensorReader& reader, const moefuse_tensor& scale,
                           const Argument& bias) {
  const Argument argument{"bias_scale", scale};
  if (argument.present() && !bias.present()) {
    fail(Fault::kValue, "bias_scale: expected ", bias.name, " for it to scale, got none");
  }
  return reader.row_scalars(argument);
}

ClampedGeGlu read_clamp(const moefuse_activation& source) {
  if (!(source.limit > 0.0F) || !std::isfinite(source.alpha) || !std::isfinite(source.offset)) {
    fail(Fault::kValue, "activation: expected a positive limit and a finite alpha and offset, got ",
         source.limit, ", ", source.alpha, " and ", source.offset);
  }
  return {source.limit, source.alpha, source.offset};
}

ActivationFunction read_function(const moefuse_activation& source) {
  switch (source.kind) {
    case MOEFUSE_SWIGLU:
      return SwiGlu{};
    case MOEFUSE_CLAMPED_GEGLU:
      return read_clamp(source);
    case MOEFUSE_GEGLU:
      return GeGlu{};
    case MOEFUSE_RELU2:
      return Relu2{};
    default:
      fail(Fault::kValue, "activation: expected a moefuse_activation_kind, got ", source.kind);
  }
}

GateLayout read_gate_layout(const ActivationFunction& function, int interleave, int expert_size) {
  if (interleave == 0) return {expert_size};
  if (inputs_of(function) == 1) {
    fail(Fault::kValue, "activation: expected no interleave without a gate, got ", interleave);
  }
  const bool whole_vectors =
      interleave > 0 && interleave % kVectorElements == 0 && expert_size % interleave == 0;
  if (interleave != 1 && !whole_vectors) {
    fail(Fault::kValue, "activation: expected an interleave of 1, or a multiple of ",
         kVectorElements, " that divides F = ", expert_size, ", got ", interleave);
  }
  return {interleave};
}

Extent z_width(const ActivationFunction& function, Extent expert_size) {
  return inputs_of(function) == 1 ? expert_size : Extent{"2F", 2 * expert_size.size};
}

// One tensor map then serves both, and their halves of z are consecutive.
void require_gate_and_up(const moefuse_mlp& source, const Weights& w1, int inputs) {
  if (inputs == 1) fail(Fault::kValue, "activation: expected a gate to go with w1_up, got none");
  if (source.activation.interleave != 0) {
    fail(Fault::kValue, "activation: expected no interleave, as gate and up are separate, got ",
         source.activation.interleave);
  }
  const auto& [gate_scales, up_scales] = w1.scales;
  if (source.w1_up.dtype != source.w1.dtype) {
    const bool is_quantized = gate_scales || w1.microscales[0];
    fail(Fault::kType, "w1_up: expected ", is_quantized ? "a quantized" : "an unquantized",
         " weight, as the gate, got ", is_quantized ? "an unquantized" : "a quantized", " one");
  }
  if (w1.microscales[0].across != w1.microscales[1].across) {
    fail(Fault::kValue,
         "w1_up: expected blocks that run as the gate's do, got the other orientation");
  }
  if (gate_scales.row_stride != up_scales.row_stride ||
      gate_scales.column_stride != up_scales.column_stride) {
    fail(Fault::kValue, "w1_up_scales: expected the last two strides of w1_scales, ",
         gate_scales.row_stride, " and ", gate_scales.column_stride, ", got ", up_scales.row_stride,
         " and ", up_scales.column_stride);
  }
  const auto& [gate, up] = w1.parts;
  if (gate.transposed != up.transposed || gate.stored.stride != up.stored.stride) {
    fail(Fault::kValue, "w1_up: expected the last two strides of w1, ", source.w1.strides[1],
         " and ", source.w1.strides[2], ", got ", source.w1_up.strides[1], " and ",
         source.w1_up.strides[2]);
  }
}

// A gradient, once it is known to go with its input.
Argument gradient_of(const Argument& input, const char* name, const moefuse_tensor& tensor) {
  const Argument gradient{name, tensor};
  require_input_of(gradient, input);
  return gradient;
}

void refuse_if_routed(std::initializer_list<Argument> arguments) {
  for (const Argument& argument : arguments) {
    if (!argument.present()) continue;
    fail(Fault::kValue, argument.name, ": expected none in a routed layer, got a tensor");
  }
}

}  // namespace

LinearArguments::LinearArguments(const moefuse_linear& source)
    : source_(source), reader_(source.x, source.recipe) {
  const Argument x{"x", source.x};
  const Argument w{"w", source.w};
  const Argument bias{"bias", source.bias};
  require_rank(w, 3, "[E, out, in]");
  experts_.size = read_expert_count(w);
  in_.size = reader_.width(x, 1, "its width");
  out_.size = reader_.width(w, 1, "out");
  layer_ = {
      reader_.matrix(x, reader_.rows(), in_),
      reader_.weights({w, {"w_scales", source.w_scales}, {"w_amax", source.w_amax}}, experts_, out_,
                      in_),
      {reader_.matrix(bias, experts_, out_), read_bias_scale(reader_, source.bias_scale, bias)}};
  batch_ = reader_.batch(source.counts, experts_);
  batch_.recipe.random_key = reader_.random_key(source.random_key);
  layer_.x_columnwise = reader_.blocks({"x_blocks", source.x_blocks}, experts_, in_.size);
  layer_.x_kept = reader_.kept({"x_blocks", source.x_blocks}, experts_, in_.size);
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
          {reader_.weight_gradient({"gradient of w", wanted.w}, experts_, out_, in_)},
          reader_.matrix(bias, experts_, out_),
          reader_.row_scalars(bias_scale),
          reader_.blocks({"dy_blocks", wanted.dy_blocks}, experts_, out_.size),
          reader_.kept({"dy_blocks", wanted.dy_blocks}, experts_, out_.size)};
}

WeightGradientArguments::WeightGradientArguments(const moefuse_weight_gradient& source) {
  const Argument target{"dw", source.dw};
  require_rank(target, 3, "[E, out, in]");
  const Extent experts{"E", read_expert_count(target)};
  source.x.dtype == MOEFUSE_UINT8 || source.recipe.kind != MOEFUSE_NO_RECIPE
      ? read_blocks(source, experts)
      : read_matrices(source, experts);
  dw.accumulate = source.accumulate != 0;
}

void WeightGradientArguments::read_matrices(const moefuse_weight_gradient& source, Extent experts) {
  const TensorReader reader(source.x);
  if (source.dy.dtype == MOEFUSE_UINT8) {
    fail(Fault::kType, "dy: expected a matrix, as x, got FP8 blocks");
  }
  require_rank({"dy", source.dy}, 2, "[R, out]");
  const Extent in{"in", reader.width({"x", source.x}, 1, "its width")};
  const Extent out{"out", reader.width({"dy", source.dy}, 1, "its width")};
  x = reader.matrix({"x", source.x}, reader.rows(), in);
  dy = reader.matrix({"dy", source.dy}, reader.rows(), out);
  dw = reader.weight_gradient({"dw", source.dw}, experts, out, in, /*any_float=*/true);
  batch = reader.batch(source.counts, experts);
}

// Blocks do not say how many rows they came from, so the batch has as many as they have room for.
void WeightGradientArguments::read_blocks(const moefuse_weight_gradient& source, Extent experts) {
  const Argument inputs{"x", source.x};
  const Argument target{"dw", source.dw};
  batch.device = read_device(inputs);
  batch.dtype = DType::kBFloat16;
  batch.recipe = read_recipe(source.recipe);
  if (!batch.recipe) batch.recipe = {Recipe::kFp8Blocks, /*power_of_two=*/false};  // any scales
  require_type(inputs, {DType::kUInt8}, "blocks (uint8), as there is a recipe");
  require_type({"dy", source.dy}, {DType::kUInt8},
               batch.recipe.is_microscaling() ? "blocks, as x" : "FP8 blocks, as x");
  const Extent in{"in", TensorReader(batch).width(target, 2, "in")};
  const Extent out{"out", TensorReader(batch).width(target, 1, "out")};

  std::int64_t row_blocks = source.x.shape[0];
  if (batch.recipe.is_microscaling()) {
    row_blocks -= std::int64_t{sizeof(float)} * experts.size;
    row_blocks /= std::int64_t{kept_block_bytes(format_of(batch.recipe))} * blocks_in(in.size);
  } else {
    require_rank(inputs, 3, "[row blocks, column blocks, bytes]");
  }
  row_blocks = std::clamp<std::int64_t>(row_blocks, 0, kMaxRows);
  batch.rows =
      static_cast<int>(std::min<std::int64_t>(most_rows(row_blocks, experts.size), kMaxRows));

  const TensorReader reader(batch);
  x_blocks = reader.blocks(inputs, experts, in.size);
  dy_blocks = reader.blocks({"dy", source.dy}, experts, out.size);
  x_kept = reader.kept(inputs, experts, in.size);
  dy_kept = reader.kept({"dy", source.dy}, experts, out.size);
  dw = reader.weight_gradient(target, experts, out, in, /*any_float=*/true);
  batch = reader.batch(source.counts, experts);
}

ActivationArguments::ActivationArguments(const moefuse_scaled_activation& source)
    : source_(source), reader_(source.x) {
  const Argument x{"x", source.x};
  const ActivationFunction function = read_function(source.activation);
  expert_size_.size = reader_.width(x, 1, "its width", inputs_of(function));
  z_width_ = z_width(function, expert_size_);
  x_ = reader_.matrix(x, reader_.rows(), z_width_);
  activation_ = {function,
                 read_gate_layout(function, source.activation.interleave, expert_size_.size),
                 reader_.row_scalars({"probs", source.probs})};
}

Matrix ActivationArguments::output(const Argument& argument) const {
  require_rank(argument, 2, "[R, F]");
  return reader_.matrix(argument, reader_.rows(), expert_size_);
}

ActivationGradients ActivationArguments::gradients(
    const moefuse_scaled_activation_gradients& wanted) const {
  const Argument probs = gradient_of({"probs", source_.probs}, "gradient of probs", wanted.probs);
  return {reader_.matrix({"gradient of x", wanted.x}, reader_.rows(), z_width_),
          {},
          reader_.row_scalars(probs)};
}

ExpertArguments::ExpertArguments(const moefuse_mlp& source)
    : source_(source), reader_(source.x, source.recipe) {
  const Argument x{"x", source.x};
  const Argument w1{"w1", source.w1};
  const Argument w1_up{"w1_up", source.w1_up};
  const Argument w2{"w2", source.w2};
  const ActivationFunction function = read_function(source.activation);
  const bool w1_holds_both = inputs_of(function) == 2 && !w1_up.present();
  require_rank(w1, 3, w1_holds_both ? "[E, 2F, H]" : "[E, F, H]");
  require_rank(w2, 3, "[E, H, F]");
  experts_.size = read_expert_count(w1);
  hidden_.size = reader_.width(x, 1, "H");
  expert_size_.size = reader_.width(w2, 2, "F");
  z_width_ = z_width(function, expert_size_);
  w1_rows_ = w1_holds_both ? z_width_ : expert_size_;

  // F comes from w2, so a fault in w2 is reported before w1 is measured against it.
  layer_.w2 = reader_.weights({w2, {"w2_scales", source.w2_scales}, {"w2_amax", source.w2_amax}},
                              experts_, hidden_, expert_size_);
  layer_.b2.values = reader_.matrix({"b2", source.b2}, experts_, hidden_);
  layer_.fc1.x = reader_.matrix(x, reader_.rows(), hidden_);
  const Argument amax{"w1_amax", source.w1_amax};
  const Weights first =
      reader_.weights({w1, {"w1_scales", source.w1_scales}, amax}, experts_, w1_rows_, hidden_);
  const Weights up = reader_.weights({w1_up, {"w1_up_scales", source.w1_up_scales}, amax}, experts_,
                                     w1_rows_, hidden_);
  layer_.fc1.w = {{first.parts[0], up.parts[0]},
                  false,
                  {first.scales[0], up.scales[0]},
                  {first.microscales[0], up.microscales[0]}};
  if (w1_up.present()) require_gate_and_up(source, layer_.fc1.w, inputs_of(function));
  layer_.fc1.bias.values = reader_.matrix({"b1", source.b1}, experts_, z_width_);
  layer_.activation = {
      function, read_gate_layout(function, source.activation.interleave, expert_size_.size), {}};
}

Matrix ExpertArguments::output(const Argument& argument) const {
  require_rank(argument, 2, "[R, H]");
  return reader_.matrix(argument, reader_.rows(), hidden_);
}

Matrix ExpertArguments::z(const moefuse_tensor* z, bool needed) const {
  const moefuse_tensor absent{};
  const Argument argument{"z", z != nullptr ? *z : absent};
  if (needed) require_rank(argument, 2, z_width_.size == expert_size_.size ? "[R, F]" : "[R, 2F]");
  return reader_.matrix(argument, {batch_.is_routed ? "T K" : "R", batch_.rows}, z_width_);
}

MlpGradients ExpertArguments::shared_gradients(const moefuse_mlp_gradients& wanted) const {
  const Argument w1_up = gradient_of({"w1_up", source_.w1_up}, "gradient of w1_up", wanted.w1_up);
  const Argument b1 = gradient_of({"b1", source_.b1}, "gradient of b1", wanted.b1);
  const Argument b2 = gradient_of({"b2", source_.b2}, "gradient of b2", wanted.b2);

  MlpGradients gradients;
  gradients.fc1.dx = reader_.matrix({"gradient of x", wanted.x}, reader_.rows(), hidden_);
  gradients.fc1.dw[0] =
      reader_.weight_gradient({"gradient of w1", wanted.w1}, experts_, w1_rows_, hidden_);
  gradients.fc1.dw[1] = reader_.weight_gradient(w1_up, experts_, w1_rows_, hidden_);
  gradients.fc1.dbias = reader_.matrix(b1, experts_, z_width_);
  gradients.fc2.dw[0] =
      reader_.weight_gradient({"gradient of w2", wanted.w2}, experts_, hidden_, expert_size_);
  gradients.fc2.dbias = reader_.matrix(b2, experts_, hidden_);
  return gradients;
}

MlpArguments::MlpArguments(const moefuse_mlp& source) : ExpertArguments(source) {
  layer_.b2.scale = read_bias_scale(reader_, source.bias_scale, {"b2", source.b2});
  layer_.activation.probs = reader_.row_scalars({"probs", source.probs});
  batch_ = reader_.batch(source.counts, experts_);
  batch_.recipe.random_key = reader_.random_key(source.random_key);
  // Last, as a caller sizes it by the others, whose faults are the ones to report.
  layer_.fc1.x_columnwise = reader_.blocks({"x_blocks", source.x_blocks}, experts_, hidden_.size);
  layer_.fc1.x_kept = reader_.kept({"x_blocks", source.x_blocks}, experts_, hidden_.size);
}

MlpGradients MlpArguments::gradients(const moefuse_mlp_gradients& wanted) const {
  const Argument probs = gradient_of({"probs", source_.probs}, "gradient of probs", wanted.probs);
  const Argument bias_scale =
      gradient_of({"bias_scale", source_.bias_scale}, "gradient of bias_scale", wanted.bias_scale);

  MlpGradients gradients = shared_gradients(wanted);
  gradients.dprobs = reader_.row_scalars(probs);
  gradients.fc2.dbias_scale = reader_.row_scalars(bias_scale);
  gradients.fc2.dy_columnwise =
      reader_.blocks({"dy_blocks", wanted.dy_blocks}, experts_, hidden_.size);
  gradients.fc2.dy_kept = reader_.kept({"dy_blocks", wanted.dy_blocks}, experts_, hidden_.size);

  const Argument dz{"gradient of z", wanted.z};
  const Argument h{"h", wanted.h};
  if (batch_.recipe.is_microscaling()) {
    gradients.fc1.dy_kept = reader_.kept(dz, experts_, z_width_.size);
    gradients.h_kept = reader_.kept(h, experts_, expert_size_.size);
  } else if (batch_.recipe) {
    gradients.fc1.dy_columnwise =
        reader_.blocks(dz, experts_, w1_rows_.size, layer_.fc1.w.part_count());
    gradients.h_columnwise = reader_.blocks(h, experts_, expert_size_.size);
  } else {
    gradients.dz = reader_.matrix(dz, reader_.rows(), z_width_);
    gradients.h = reader_.matrix(h, reader_.rows(), expert_size_);
  }
  return gradients;
}

MoeArguments::MoeArguments(const moefuse_moe& source) : ExpertArguments(source.experts) {
  refuse_if_routed({{"counts", source_.counts},
                    {"bias_scale", source_.bias_scale},
                    {"x_blocks", source_.x_blocks}});
  const Argument ids{"expert_ids", source.expert_ids};
  require_rank(ids, 2, "[T, K]");
  slots_ = reader_.slots(ids.tensor.shape[1], experts_.size, ids, {"probs", source_.probs});
  if (source.slot_capacity < 0) {
    fail(Fault::kValue, "slot_capacity: expected 0 or more, got ", source.slot_capacity);
  }

  batch_ = reader_.routed_batch(slots_, experts_.size);
  if (0 < source.slot_capacity && source.slot_capacity < batch_.rows) {
    batch_.rows = static_cast<int>(source.slot_capacity);
  }
  batch_.recipe.random_key = reader_.random_key(source_.random_key);
}

RoutedMlpGradients MoeArguments::gradients(const moefuse_mlp_gradients& wanted) const {
  refuse_if_routed({{"gradient of bias_scale", wanted.bias_scale},
                    {"gradient of z", wanted.z},
                    {"h", wanted.h},
                    {"dy_blocks", wanted.dy_blocks}});
  const Argument probs = gradient_of({"probs", source_.probs}, "gradient of probs", wanted.probs);
  return {shared_gradients(wanted), reader_.slot_values(probs, {"K", slots_.top_k})};
}

}  // namespace moefuse::api

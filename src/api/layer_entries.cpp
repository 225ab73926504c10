// The C entries of the layers.
#include "api/arguments.hpp"
#include "api/pass.hpp"
#include "core/arena.hpp"
#include "layers/fp8_linear.hpp"
#include "layers/fp8_mlp.hpp"
#include "layers/grouped_linear.hpp"
#include "layers/grouped_mlp.hpp"
#include "layers/microscaled_linear.hpp"
#include "layers/microscaled_mlp.hpp"
#include "layers/routed_mlp.hpp"
#include "moefuse/moefuse.h"

namespace moefuse::api {
namespace {

// Each of these lays out a pass in the workspace, by the batch's recipe, and calls `use` with it.
// A query then only measures it.

template <class Fp8, class Microscaled, class Plain, class Use, class... Arguments>
void lay_out(Pass& pass, Plain make_plain, Use use, const Arguments&... arguments) {
  const Recipe& recipe = pass.batch().recipe;
  if (!recipe) return use(make_plain());
  if (recipe.is_microscaling()) return use(Microscaled(pass.arena(), pass.backend(), arguments...));
  use(Fp8(pass.arena(), pass.backend(), arguments...));
}

template <class Use>
void lay_out_forward(Pass& pass, const Linear& layer, Use use) {
  const auto plain = [&] { return LinearForward(layer); };
  lay_out<Fp8LinearForward, MicroscaledLinearForward>(pass, plain, use, layer);
}

template <class Use>
void lay_out_backward(Pass& pass, const Linear& layer, const LinearGradients& wanted, Use use) {
  const auto plain = [&] { return LinearBackward(layer, wanted); };
  lay_out<Fp8LinearBackward, MicroscaledLinearBackward>(pass, plain, use, layer, wanted);
}

template <class Use>
void lay_out_forward(Pass& pass, const Mlp& layer, Use use) {
  const auto plain = [&] { return MlpForward(pass.arena(), pass.batch(), layer); };
  lay_out<Fp8MlpForward, MicroscaledMlpForward>(pass, plain, use, layer);
}

template <class Use>
void lay_out_backward(Pass& pass, const Mlp& layer, const MlpGradients& wanted, Use use) {
  const auto plain = [&] { return MlpBackward(pass.arena(), pass.backend(), layer, wanted); };
  lay_out<Fp8MlpBackward, MicroscaledMlpBackward>(pass, plain, use, layer, wanted);
}

// These two call `use` with a function of z, and of y or dy.

template <class Use>
void lay_out_forward(Pass& pass, const RoutedMlp& layer, Use use) {
  const RoutedForward routed(pass.arena(), pass.batch(), layer);
  lay_out_forward(pass, routed.grouped(), [&](const auto& steps) {
    use([&](const Matrix& z, const Matrix& y) {
      routed.run(pass.begin(routed.routing()), steps, z, y);
    });
  });
}

template <class Use>
void lay_out_backward(Pass& pass, const RoutedMlp& layer, const RoutedMlpGradients& wanted,
                      Use use) {
  const RoutedBackward routed(pass.arena(), pass.batch(), layer, wanted);
  lay_out_backward(pass, routed.grouped(), routed.grouped_gradients(), [&](const auto& steps) {
    use([&](const Matrix& z, const Matrix& dy) {
      routed.run(pass.begin(routed.routing()), steps, z, dy);
    });
  });
}

// This one calls `use` with a function of the back end.
template <class Use>
void lay_out_weight_gradient(Pass& pass, const WeightGradientArguments& job, Use use) {
  if (pass.batch().recipe.is_microscaling()) {
    const MicroscaledWeightGradient steps(pass.arena(), pass.batch(), job.dy_kept, job.x_kept);
    return use([&](Backend& backend) { steps.run(backend, job.dw); });
  }
  if (pass.batch().recipe) {
    pass.backend().take_fp8_scratch(pass.arena(), job.dy_blocks.width, job.x_blocks.width);
  }
  use([&](Backend& backend) {
    pass.batch().recipe ? backend.sum_outer_products(job.dy_blocks, job.x_blocks, job.dw)
                        : backend.sum_outer_products(job.dy, job.x, job.dw);
  });
}

void require_random_key(const Batch& batch) {
  if (!batch.recipe.stochastic || batch.recipe.random_key != nullptr) return;
  fail(Fault::kValue,
       "random_key: expected a tensor, as the recipe rounds stochastically, got none");
}

constexpr auto kOnlyMeasure = [](const auto& /*steps*/) {};

}  // namespace
}  // namespace moefuse::api

using namespace moefuse;
using namespace moefuse::api;

moefuse_status moefuse_linear_workspace(const moefuse_linear* layer, size_t* bytes) {
  return guarded([&] {
    const LinearArguments arguments(required(layer, "layer"));
    Pass pass(arguments.batch());
    lay_out_forward(pass, arguments.layer(), kOnlyMeasure);
    required(bytes, "bytes") = pass.arena().bytes_taken();
  });
}

moefuse_status moefuse_linear_forward(const moefuse_linear* layer, const moefuse_tensor* y,
                                      const moefuse_context* context) {
  return guarded([&] {
    const LinearArguments arguments(required(layer, "layer"));
    const Matrix output = arguments.output({"y", required(y, "y")});
    Pass pass(arguments.batch(), required(context, "context"));
    lay_out_forward(pass, arguments.layer(),
                    [&](const auto& steps) { steps.run(pass.begin(), output); });
  });
}

moefuse_status moefuse_linear_backward_workspace(const moefuse_linear* layer,
                                                 const moefuse_linear_gradients* gradients,
                                                 size_t* bytes) {
  return guarded([&] {
    const LinearArguments arguments(required(layer, "layer"));
    const LinearGradients wanted = arguments.gradients(required(gradients, "gradients"));
    Pass pass(arguments.batch());
    lay_out_backward(pass, arguments.layer(), wanted, kOnlyMeasure);
    required(bytes, "bytes") = pass.arena().bytes_taken();
  });
}

moefuse_status moefuse_linear_backward(const moefuse_linear* layer, const moefuse_tensor* dy,
                                       const moefuse_linear_gradients* gradients,
                                       const moefuse_context* context) {
  return guarded([&] {
    const LinearArguments arguments(required(layer, "layer"));
    const Matrix upstream = arguments.output({"dy", required(dy, "dy")});
    const LinearGradients wanted = arguments.gradients(required(gradients, "gradients"));
    require_random_key(arguments.batch());
    Pass pass(arguments.batch(), required(context, "context"));
    lay_out_backward(pass, arguments.layer(), wanted,
                     [&](const auto& steps) { steps.run(pass.begin(), upstream); });
  });
}

moefuse_status moefuse_weight_gradient_workspace(const moefuse_weight_gradient* layer,
                                                 size_t* bytes) {
  return guarded([&] {
    const WeightGradientArguments arguments(required(layer, "layer"));
    Pass pass(arguments.batch);
    lay_out_weight_gradient(pass, arguments, kOnlyMeasure);
    required(bytes, "bytes") = pass.arena().bytes_taken();
  });
}

moefuse_status moefuse_weight_gradient_run(const moefuse_weight_gradient* layer,
                                           const moefuse_context* context) {
  return guarded([&] {
    const WeightGradientArguments arguments(required(layer, "layer"));
    Pass pass(arguments.batch, required(context, "context"));
    lay_out_weight_gradient(pass, arguments, [&](const auto& run) { run(pass.begin()); });
  });
}

moefuse_status moefuse_scaled_activation_check(const moefuse_scaled_activation* layer) {
  return guarded([&] {
    const ActivationArguments arguments(required(layer, "layer"));
    const Pass pass(arguments.batch());
  });
}

moefuse_status moefuse_scaled_activation_forward(const moefuse_scaled_activation* layer,
                                                 const moefuse_tensor* y,
                                                 const moefuse_context* context) {
  return guarded([&] {
    const ActivationArguments arguments(required(layer, "layer"));
    const Matrix output = arguments.output({"y", required(y, "y")});
    Pass pass(arguments.batch(), required(context, "context"));
    if (output) pass.begin().activate(arguments.activation(), arguments.x(), output);
  });
}

moefuse_status moefuse_scaled_activation_backward(
    const moefuse_scaled_activation* layer, const moefuse_tensor* dy,
    const moefuse_scaled_activation_gradients* gradients, const moefuse_context* context) {
  return guarded([&] {
    const ActivationArguments arguments(required(layer, "layer"));
    const Matrix upstream = arguments.output({"dy", required(dy, "dy")});
    const ActivationGradients wanted = arguments.gradients(required(gradients, "gradients"));
    Pass pass(arguments.batch(), required(context, "context"));
    if (!wanted.dz && !wanted.dprobs) return;
    pass.begin().activate_backward(arguments.activation(), arguments.x(), upstream, wanted.dz,
                                   wanted.dprobs);
  });
}

moefuse_status moefuse_mlp_unfused_steps(const moefuse_mlp* layer, const char** text) {
  return guarded([&] {
    const MlpArguments arguments(required(layer, "layer"));
    const Recipe& recipe = arguments.batch().recipe;
    const char*& result = required(text, "text") = "";
    if (recipe.is_microscaling()) {
      result = kUnfusedMicroscalingSteps;
    } else if (recipe) {
      result = unfused_fp8_steps(Pass(arguments.batch()).backend(), arguments.layer());
    }
  });
}

moefuse_status moefuse_mlp_forward_workspace(const moefuse_mlp* layer, size_t* bytes) {
  return guarded([&] {
    const MlpArguments arguments(required(layer, "layer"));
    Pass pass(arguments.batch());
    lay_out_forward(pass, arguments.layer(), kOnlyMeasure);
    required(bytes, "bytes") = pass.arena().bytes_taken();
  });
}

moefuse_status moefuse_mlp_forward(const moefuse_mlp* layer, const moefuse_tensor* y,
                                   const moefuse_tensor* z, const moefuse_context* context) {
  return guarded([&] {
    const MlpArguments arguments(required(layer, "layer"));
    const Matrix output = arguments.output({"y", required(y, "y")});
    const Matrix kept = arguments.z(z, false);
    Pass pass(arguments.batch(), required(context, "context"));
    lay_out_forward(pass, arguments.layer(),
                    [&](const auto& steps) { steps.run(pass.begin(), kept, output); });
  });
}

moefuse_status moefuse_mlp_backward_workspace(const moefuse_mlp* layer,
                                              const moefuse_mlp_gradients* gradients,
                                              size_t* bytes) {
  return guarded([&] {
    const MlpArguments arguments(required(layer, "layer"));
    const MlpGradients wanted = arguments.gradients(required(gradients, "gradients"));
    Pass pass(arguments.batch());
    lay_out_backward(pass, arguments.layer(), wanted, kOnlyMeasure);
    required(bytes, "bytes") = pass.arena().bytes_taken();
  });
}

moefuse_status moefuse_mlp_backward(const moefuse_mlp* layer, const moefuse_tensor* dy,
                                    const moefuse_tensor* z, const moefuse_mlp_gradients* gradients,
                                    const moefuse_context* context) {
  return guarded([&] {
    const MlpArguments arguments(required(layer, "layer"));
    const Matrix upstream = arguments.output({"dy", required(dy, "dy")});
    const MlpGradients wanted = arguments.gradients(required(gradients, "gradients"));
    const Matrix kept = arguments.z(z, wanted.need_z());
    require_random_key(arguments.batch());
    Pass pass(arguments.batch(), required(context, "context"));
    lay_out_backward(pass, arguments.layer(), wanted,
                     [&](const auto& steps) { steps.run(pass.begin(), kept, upstream); });
  });
}

moefuse_status moefuse_moe_configuration(const moefuse_moe* layer, const char** text) {
  return guarded([&] {
    const MoeArguments arguments(required(layer, "layer"));
    Pass pass(arguments.batch());
    required(text, "text") = pass.backend().configuration(arguments.layer().experts.fc1.w);
  });
}

moefuse_status moefuse_moe_forward_workspace(const moefuse_moe* layer, size_t* bytes) {
  return guarded([&] {
    const MoeArguments arguments(required(layer, "layer"));
    Pass pass(arguments.batch());
    lay_out_forward(pass, arguments.layer(), kOnlyMeasure);
    required(bytes, "bytes") = pass.arena().bytes_taken();
  });
}

moefuse_status moefuse_moe_forward(const moefuse_moe* layer, const moefuse_tensor* y,
                                   const moefuse_tensor* z, const moefuse_context* context) {
  return guarded([&] {
    const MoeArguments arguments(required(layer, "layer"));
    const Matrix output = arguments.output({"y", required(y, "y")});
    const Matrix kept = arguments.z(z, false);
    arguments.check_host_ids();
    Pass pass(arguments.batch(), required(context, "context"));
    lay_out_forward(pass, arguments.layer(), [&](const auto& run) { run(kept, output); });
  });
}

moefuse_status moefuse_moe_backward_workspace(const moefuse_moe* layer,
                                              const moefuse_mlp_gradients* gradients,
                                              size_t* bytes) {
  return guarded([&] {
    const MoeArguments arguments(required(layer, "layer"));
    const RoutedMlpGradients wanted = arguments.gradients(required(gradients, "gradients"));
    Pass pass(arguments.batch());
    lay_out_backward(pass, arguments.layer(), wanted, kOnlyMeasure);
    required(bytes, "bytes") = pass.arena().bytes_taken();
  });
}

moefuse_status moefuse_moe_backward(const moefuse_moe* layer, const moefuse_tensor* dy,
                                    const moefuse_tensor* z, const moefuse_mlp_gradients* gradients,
                                    const moefuse_context* context) {
  return guarded([&] {
    const MoeArguments arguments(required(layer, "layer"));
    const Matrix upstream = arguments.output({"dy", required(dy, "dy")});
    const RoutedMlpGradients wanted = arguments.gradients(required(gradients, "gradients"));
    const Matrix kept = arguments.z(z, wanted.need_z());
    require_random_key(arguments.batch());
    arguments.check_host_ids();
    Pass pass(arguments.batch(), required(context, "context"));
    lay_out_backward(pass, arguments.layer(), wanted,
                     [&](const auto& run) { run(kept, upstream); });
  });
}

// The C entries: check the arguments, choose a back end, lay out the workspace, run the layer.
#include <cstdint>
#include <exception>
#include <memory>
#include <new>
#include <string>
#include <string_view>

#include "api/arguments.hpp"
#include "api/quantization_arguments.hpp"
#include "core/arena.hpp"
#include "core/error.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "layers/fp8_linear.hpp"
#include "layers/fp8_mlp.hpp"
#include "layers/grouped_linear.hpp"
#include "layers/grouped_mlp.hpp"
#include "moefuse/moefuse.h"

namespace moefuse::api {
namespace {

thread_local std::string last_error;

moefuse_status status_of(Fault fault) {
  switch (fault) {
    case Fault::kValue:
      return MOEFUSE_BAD_VALUE;
    case Fault::kType:
      return MOEFUSE_BAD_TYPE;
    case Fault::kNoKernel:
      return MOEFUSE_NO_KERNEL;
    case Fault::kCuda:
      return MOEFUSE_CUDA_FAILURE;
  }
  return MOEFUSE_INTERNAL_ERROR;
}

template <class Body>
moefuse_status guarded(Body body) {
  try {
    body();
    return MOEFUSE_OK;
  } catch (const Error& error) {
    last_error = error.what();
    return status_of(error.fault());
  } catch (const std::bad_alloc&) {
    last_error = "out of memory";
    return MOEFUSE_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    last_error = error.what();
    return MOEFUSE_INTERNAL_ERROR;
  }
}

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) fail(Fault::kValue, name, ": expected a pointer, got null");
  return *pointer;
}

// A back end and the workspace that it shares with the layer. Without a context it only measures.
class Pass {
 public:
  explicit Pass(const Batch& batch, const moefuse_context& context = {})
      : context_(context),
        arena_(context.workspace),
        backend_(batch.device == kCpuDevice ? cpu::make_backend(batch, context.threads)
                                            : cuda::make_backend(batch, arena_, context.stream)) {}

  Arena& arena() { return arena_; }
  [[nodiscard]] const Backend& backend() const { return *backend_; }
  [[nodiscard]] const Batch& batch() const { return backend_->batch(); }

  // Once all buffers are taken: the last check, and the first launch.
  Backend& begin() {
    const std::size_t given = context_.workspace != nullptr ? context_.workspace_bytes : 0;
    if (given < arena_.bytes_taken()) {
      fail(Fault::kValue, "workspace: expected ", arena_.bytes_taken(), " bytes, got ", given);
    }
    if (reinterpret_cast<std::uintptr_t>(context_.workspace) % kVectorBytes != 0) {
      fail(Fault::kValue, "workspace: expected data aligned to ", kVectorBytes,
           " bytes, got address ", context_.workspace);
    }
    backend_->begin();
    return *backend_;
  }

 private:
  moefuse_context context_;
  Arena arena_;
  std::unique_ptr<Backend> backend_;
};

// Each of these lays out a pass in the workspace, by the batch's recipe, and calls `use` with it.
// A query then only measures it.

template <class Use>
void lay_out_forward(Pass& pass, const Linear& layer, Use use) {
  if (pass.batch().recipe.fp8_blocks) {
    return use(Fp8LinearForward(pass.arena(), pass.batch(), layer));
  }
  use(LinearForward(layer));
}

template <class Use>
void lay_out_backward(Pass& pass, const Linear& layer, const LinearGradients& wanted, Use use) {
  if (pass.batch().recipe.fp8_blocks) {
    return use(Fp8LinearBackward(pass.arena(), pass.batch(), layer, wanted));
  }
  use(LinearBackward(layer, wanted));
}

template <class Use>
void lay_out_forward(Pass& pass, const Mlp& layer, Use use) {
  if (pass.batch().recipe.fp8_blocks) return use(Fp8MlpForward(pass.arena(), pass.batch(), layer));
  use(MlpForward(pass.arena(), pass.batch(), layer));
}

template <class Use>
void lay_out_backward(Pass& pass, const Mlp& layer, const MlpGradients& wanted, Use use) {
  if (pass.batch().recipe.fp8_blocks) {
    return use(Fp8MlpBackward(pass.arena(), pass.backend(), layer, wanted));
  }
  use(MlpBackward(pass.arena(), pass.backend(), layer, wanted));
}

constexpr auto kOnlyMeasure = [](const auto& /*steps*/) {};

}  // namespace
}  // namespace moefuse::api

using namespace moefuse;
using namespace moefuse::api;

const char* moefuse_last_error() { return last_error.c_str(); }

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
    Pass pass(arguments.batch(), required(context, "context"));
    lay_out_backward(pass, arguments.layer(), wanted,
                     [&](const auto& steps) { steps.run(pass.begin(), upstream); });
  });
}

moefuse_status moefuse_weight_gradient_workspace(const moefuse_weight_gradient* layer,
                                                 size_t* bytes) {
  return guarded([&] {
    const WeightGradientArguments arguments(required(layer, "layer"));
    required(bytes, "bytes") = Pass(arguments.batch).arena().bytes_taken();
  });
}

moefuse_status moefuse_weight_gradient_run(const moefuse_weight_gradient* layer,
                                           const moefuse_context* context) {
  return guarded([&] {
    const WeightGradientArguments arguments(required(layer, "layer"));
    Pass pass(arguments.batch, required(context, "context"));
    if (arguments.batch.recipe.fp8_blocks) {
      pass.begin().sum_outer_products(arguments.dy_blocks, arguments.x_blocks, arguments.dw);
    } else {
      pass.begin().sum_outer_products(arguments.dy, arguments.x, arguments.dw);
    }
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
    required(text, "text") =
        arguments.batch().recipe.fp8_blocks ? unfused_fp8_steps(arguments.layer()) : "";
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
    Pass pass(arguments.batch(), required(context, "context"));
    lay_out_backward(pass, arguments.layer(), wanted,
                     [&](const auto& steps) { steps.run(pass.begin(), kept, upstream); });
  });
}

moefuse_status moefuse_quantization_workspace(const moefuse_quantization* job, size_t* bytes) {
  return guarded([&] {
    const QuantizationArguments arguments(required(job, "job"));
    required(bytes, "bytes") = Pass(arguments.batch).arena().bytes_taken();
  });
}

moefuse_status moefuse_quantize(const moefuse_quantization* job, const moefuse_context* context) {
  return guarded([&] {
    const QuantizationArguments arguments(required(job, "job"));
    Pass pass(arguments.batch, required(context, "context"));
    if (!arguments.job.tensor) return;
    Backend& backend = pass.begin();
    backend.clear(arguments.job.scales, arguments.scale_bytes);
    backend.quantize(arguments.job);
  });
}

moefuse_status moefuse_dequantize(const moefuse_quantization* job, const moefuse_context* context) {
  return guarded([&] {
    const QuantizationArguments arguments(required(job, "job"));
    require_type({"x", job->x}, {DType::kFloat32}, "float32");
    if (job->x.experts != nullptr) {
      fail(Fault::kValue, "x: expected one tensor, got a discrete one");
    }
    Pass pass(arguments.batch, required(context, "context"));
    if (arguments.job.tensor) pass.begin().dequantize(arguments.job);
  });
}

moefuse_status moefuse_describe_device(int32_t device, moefuse_device_report* report) {
  return guarded([&] {
    const DeviceReport& found = device == MOEFUSE_CPU ? cpu::report() : cuda::report(device);
    required(report, "report") = {found.name.c_str(), found.kernels.c_str(), found.reason.c_str()};
  });
}

const char* moefuse_version() { return MOEFUSE_VERSION; }

size_t moefuse_struct_size(const char* name) {
  const std::string_view wanted = name != nullptr ? name : "";
#define MOEFUSE_SIZE_OF(type) \
  if (wanted == #type) return sizeof(type)
  MOEFUSE_SIZE_OF(moefuse_tensor);
  MOEFUSE_SIZE_OF(moefuse_context);
  MOEFUSE_SIZE_OF(moefuse_recipe);
  MOEFUSE_SIZE_OF(moefuse_linear);
  MOEFUSE_SIZE_OF(moefuse_linear_gradients);
  MOEFUSE_SIZE_OF(moefuse_weight_gradient);
  MOEFUSE_SIZE_OF(moefuse_activation);
  MOEFUSE_SIZE_OF(moefuse_scaled_activation);
  MOEFUSE_SIZE_OF(moefuse_scaled_activation_gradients);
  MOEFUSE_SIZE_OF(moefuse_mlp);
  MOEFUSE_SIZE_OF(moefuse_mlp_gradients);
  MOEFUSE_SIZE_OF(moefuse_quantization);
  MOEFUSE_SIZE_OF(moefuse_device_report);
#undef MOEFUSE_SIZE_OF
  return 0;
}

// The C entries: check the arguments, choose a back end, lay out the workspace, run the layer.
#include <cstdint>
#include <exception>
#include <memory>
#include <new>
#include <string>
#include <string_view>

#include "api/arguments.hpp"
#include "core/arena.hpp"
#include "core/error.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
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

}  // namespace
}  // namespace moefuse::api

using namespace moefuse;
using namespace moefuse::api;

const char* moefuse_last_error() { return last_error.c_str(); }

moefuse_status moefuse_linear_workspace(const moefuse_linear* layer, size_t* bytes) {
  return guarded([&] {
    const LinearArguments arguments(required(layer, "layer"));
    required(bytes, "bytes") = Pass(arguments.batch()).arena().bytes_taken();
  });
}

moefuse_status moefuse_linear_forward(const moefuse_linear* layer, const moefuse_tensor* y,
                                      const moefuse_context* context) {
  return guarded([&] {
    const LinearArguments arguments(required(layer, "layer"));
    const Matrix output = arguments.output({"y", required(y, "y")});
    Pass pass(arguments.batch(), required(context, "context"));
    linear_forward(pass.begin(), arguments.layer(), output);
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
    linear_backward(pass.begin(), arguments.layer(), upstream, wanted);
  });
}

moefuse_status moefuse_mlp_forward_workspace(const moefuse_mlp* layer, size_t* bytes) {
  return guarded([&] {
    const MlpArguments arguments(required(layer, "layer"));
    Pass pass(arguments.batch());
    take_forward_buffers(pass.arena(), arguments.batch(), arguments.layer());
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
    const auto buffers = take_forward_buffers(pass.arena(), arguments.batch(), arguments.layer());
    mlp_forward(pass.begin(), arguments.layer(), buffers, kept, output);
  });
}

moefuse_status moefuse_mlp_backward_workspace(const moefuse_mlp* layer,
                                              const moefuse_mlp_gradients* gradients,
                                              size_t* bytes) {
  return guarded([&] {
    const MlpArguments arguments(required(layer, "layer"));
    const MlpGradients wanted = arguments.gradients(required(gradients, "gradients"));
    Pass pass(arguments.batch());
    take_backward_buffers(pass.arena(), arguments.batch(), pass.backend(), arguments.layer(),
                          wanted);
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
    const auto buffers = take_backward_buffers(pass.arena(), arguments.batch(), pass.backend(),
                                               arguments.layer(), wanted);
    mlp_backward(pass.begin(), arguments.layer(), buffers, kept, upstream, wanted);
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
  if (wanted == "moefuse_tensor") return sizeof(moefuse_tensor);
  if (wanted == "moefuse_context") return sizeof(moefuse_context);
  if (wanted == "moefuse_linear") return sizeof(moefuse_linear);
  if (wanted == "moefuse_linear_gradients") return sizeof(moefuse_linear_gradients);
  if (wanted == "moefuse_activation") return sizeof(moefuse_activation);
  if (wanted == "moefuse_mlp") return sizeof(moefuse_mlp);
  if (wanted == "moefuse_mlp_gradients") return sizeof(moefuse_mlp_gradients);
  if (wanted == "moefuse_device_report") return sizeof(moefuse_device_report);
  return 0;
}

// The library's own state: errors, the choice of kernels, and the entries that tell of them.
#include <atomic>
#include <cstdint>
#include <exception>
#include <new>
#include <string>
#include <string_view>

#include "api/pass.hpp"
#include "core/error.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "moefuse/moefuse.h"

namespace moefuse::api {
namespace {

thread_local std::string last_error;

// For all threads, as a backward pass often runs on another than its forward pass.
std::atomic<bool> force_portable = false;
std::atomic<int> reserved_sms = 0;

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

}  // namespace

moefuse_status report_exception() {
  try {
    throw;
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

Pass::Pass(const Batch& batch, const moefuse_context& context)
    : context_(context),
      arena_(context.workspace),
      backend_(batch.device == kCpuDevice
                   ? cpu::make_backend(batch, context.threads)
                   : cuda::make_backend(batch, arena_,
                                        {context.stream, force_portable, reserved_sms})) {}

void Pass::check_workspace() const {
  const std::size_t given = context_.workspace != nullptr ? context_.workspace_bytes : 0;
  if (given < arena_.bytes_taken()) {
    fail(Fault::kValue, "workspace: expected ", arena_.bytes_taken(), " bytes, got ", given);
  }
  if (reinterpret_cast<std::uintptr_t>(context_.workspace) % kVectorBytes != 0) {
    fail(Fault::kValue, "workspace: expected data aligned to ", kVectorBytes,
         " bytes, got address ", context_.workspace);
  }
}

}  // namespace moefuse::api

using namespace moefuse;
using namespace moefuse::api;

const char* moefuse_last_error() { return last_error.c_str(); }

int32_t moefuse_force_portable_kernels(int32_t forced) {
  return force_portable.exchange(forced != 0) ? 1 : 0;
}

moefuse_status moefuse_reserve_sms(int64_t count, int64_t* before) {
  return guarded([&] {
    constexpr int kMostSms = 1024;
    if (count < 0 || count > kMostSms) {
      fail(Fault::kValue, "count: expected 0 to ", kMostSms, " SMs, got ", count);
    }
    const int previous = reserved_sms.exchange(static_cast<int>(count));
    if (before != nullptr) *before = previous;
  });
}

moefuse_status moefuse_describe_device(int32_t device, moefuse_device_report* report) {
  return guarded([&] {
    const DeviceReport& found =
        device == MOEFUSE_CPU ? cpu::report() : cuda::report(device, force_portable);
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
  MOEFUSE_SIZE_OF(moefuse_moe);
  MOEFUSE_SIZE_OF(moefuse_exchange);
  MOEFUSE_SIZE_OF(moefuse_quantization);
  MOEFUSE_SIZE_OF(moefuse_scale_conversion);
  MOEFUSE_SIZE_OF(moefuse_weight_packing);
  MOEFUSE_SIZE_OF(moefuse_device_report);
#undef MOEFUSE_SIZE_OF
  return 0;
}

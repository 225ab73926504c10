#include "cuda/backend.hpp"

#include "core/error.hpp"
#include "cuda/kernel_choice.hpp"
#include "cuda/runtime.hpp"
#include "cuda/sm80/backend.hpp"
#include "cuda/sm90/backend.hpp"

namespace moefuse::cuda {
namespace {

struct Reports {
  DeviceReport best;
  DeviceReport portable;
};

DeviceReport explain_failure(cudaError_t status) {
  int driver_version = 0;
  if (cudaDriverGetVersion(&driver_version) == cudaSuccess && driver_version == 0) {
    return {"", "", "this machine has no NVIDIA driver"};
  }
  return {"", "",
          concatenate("CUDA ", CUDART_VERSION / 1000, " cannot open it (",
                      cudaGetErrorString(status), ")")};
}

Reports examine(int device) {
  cudaDeviceProp properties{};
  const cudaError_t status = cudaGetDeviceProperties(&properties, device);
  if (status != cudaSuccess) return {explain_failure(status), explain_failure(status)};
  const auto choose = [&](bool forced) {
    return choose_kernels(properties.name, properties.major, properties.minor, forced);
  };
  return {choose(false), choose(true)};
}

}  // namespace

const DeviceReport& report(int device, bool force_portable) {
  const Reports& reports = once_per_device(device, [&] { return examine(device); });
  return force_portable ? reports.portable : reports.best;
}

std::unique_ptr<Backend> make_backend(const Batch& batch, Arena& arena, const Settings& settings) {
  const DeviceReport& device = report(batch.device, settings.force_portable);
  if (device.kernels.empty()) refuse_device(batch.device, device);
  const auto make = device.kernels == kHopperKernels ? sm90::make_backend : sm80::make_backend;
  return make(batch, arena,
              {batch.device, static_cast<cudaStream_t>(settings.stream), settings.reserved_sms});
}

}  // namespace moefuse::cuda

#include "cuda/backend.hpp"

namespace moefuse::cuda {

const DeviceReport& report(int /*device*/, bool /*force_portable*/) {
  static const DeviceReport kAbsent{
      "", "",
      "this moefuse was built without CUDA; rebuild it with nvcc 12.8 or later on the PATH"};
  return kAbsent;
}

std::unique_ptr<Backend> make_backend(const Batch& batch, Arena& /*arena*/,
                                      const Settings& settings) {
  refuse_device(batch.device, report(batch.device, settings.force_portable));
}

}  // namespace moefuse::cuda

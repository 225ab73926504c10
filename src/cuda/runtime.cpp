#include "cuda/runtime.hpp"

#include <cudaTypedefs.h>

namespace moefuse::cuda {

DeviceScope::DeviceScope(int device) {
  static const auto get_context = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  static const auto set_context = driver_function<PFN_cuCtxSetCurrent_v4000>("cuCtxSetCurrent");
  set_context_ = set_context;
  check(get_context(&previous_), "reading the current context");
  check(cudaSetDevice(device), "selecting the tensors' device");
}

DeviceScope::~DeviceScope() { set_context_(previous_); }

}  // namespace moefuse::cuda

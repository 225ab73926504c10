// The CUDA runtime and driver, with failures as exceptions. The runtime is linked statically and
// driver functions are fetched at run time, so the library loads on a machine without a driver.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <map>
#include <mutex>

#include "core/error.hpp"

namespace moefuse::cuda {

inline void check(cudaError_t status, const char* doing) {
  if (status != cudaSuccess) {
    fail(Fault::kCuda, "CUDA failed while ", doing, ": ", cudaGetErrorString(status));
  }
}

inline void check(CUresult status, const char* doing) {
  if (status != CUDA_SUCCESS) {
    fail(Fault::kCuda, "the CUDA driver failed while ", doing, ": error ", status);
  }
}

template <class Function>
Function driver_function(const char* name) {
  constexpr unsigned kDriverVersion = 12000;  // fixes the function's signature
  void* address = nullptr;
  check(
      cudaGetDriverEntryPointByVersion(name, &address, kDriverVersion, cudaEnableDefault, nullptr),
      "looking up a driver function");
  if (address == nullptr) fail(Fault::kCuda, "the CUDA driver has no ", name);
  return reinterpret_cast<Function>(address);
}

// What `find` gave the first time on this device. It lives as long as the library, and each type of
// function has its own.
template <class Find>
const auto& once_per_device(int device, Find find) {
  static std::mutex mutex;
  static std::map<int, decltype(find())> by_device;
  const std::scoped_lock lock(mutex);
  const auto known = by_device.find(device);
  return known != by_device.end() ? known->second : by_device[device] = find();
}

// Makes a device current for a scope. It restores the thread's context, not its device number: a
// new thread has no context, and "restoring" device 0 would create one there.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  CUcontext previous_ = nullptr;
  CUresult (*set_context_)(CUcontext);
};

// Where a call's kernels run.
struct Queue {
  int device;
  cudaStream_t stream;
  int reserved_sms;  // which a persistent kernel leaves to other streams
};

#ifdef __CUDACC__
struct LaunchShape {
  dim3 blocks;
  int threads;
  std::size_t shared_bytes = 0;
  bool starts_early = false;  // for launch_early() to decide
};

// On the current device, for more than 48 KiB.
template <class... Parameters>
void allow_shared_bytes(void (*kernel)(Parameters...), std::size_t bytes) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             static_cast<int>(bytes)),
        "reserving shared memory");
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const LaunchShape& shape, const Queue& queue,
            const Arguments&... arguments) {
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization, {}, {}};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      shape.blocks, dim3(shape.threads),         shape.shared_bytes, queue.stream,
      &early,       shape.starts_early ? 1U : 0U};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}
#endif

}  // namespace moefuse::cuda

// The GPU back end. A build without nvcc implements this header in absent.cpp.
#pragma once

#include <memory>

#include "core/arena.hpp"
#include "core/device_report.hpp"
#include "core/views.hpp"
#include "layers/backend.hpp"

namespace moefuse::cuda {

// The report lives as long as the library.
const DeviceReport& report(int device, bool force_portable);

struct Settings {
  void* stream;
  bool force_portable;
  int reserved_sms;
};

// Launches nothing. Throws Fault::kNoKernel if the batch's device has no kernels.
std::unique_ptr<Backend> make_backend(const Batch& batch, Arena& arena, const Settings& settings);

}  // namespace moefuse::cuda

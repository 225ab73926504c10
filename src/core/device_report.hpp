#pragma once

#include <string>

#include "core/error.hpp"

namespace moefuse {

// Which kernels a device gets, and why.
struct DeviceReport {
  std::string name;
  std::string kernels;  // empty if the device cannot be used
  std::string reason;
};

[[noreturn]] inline void refuse_device(int device, const DeviceReport& report) {
  fail(Fault::kNoKernel, "x: expected a device with kernels, got cuda:", device, ": ",
       report.reason);
}

}  // namespace moefuse

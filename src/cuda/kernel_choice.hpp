#pragma once

#include <string>

#include "core/device_report.hpp"
#include "core/error.hpp"

namespace moefuse::cuda {

inline DeviceReport choose_kernels(const std::string& name, int major, int minor) {
  const std::string has = concatenate(name, " has compute capability ", major, ".", minor);
  if (major == 9 && minor == 0) {
    return {name, "sm90",
            has + ": fused TMA + WGMMA kernels, for bfloat16, float16 and FP8 blocks"};
  }
  return {name, "", has + ", and the only GPU kernels need 9.0 (Hopper: H100, H200)"};
}

}  // namespace moefuse::cuda

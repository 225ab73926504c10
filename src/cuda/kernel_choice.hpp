#pragma once

#include <string>

#include "core/device_report.hpp"
#include "core/error.hpp"

namespace moefuse::cuda {

constexpr const char* kHopperKernels = "sm90";
constexpr const char* kPortableKernels = "sm80";

inline DeviceReport choose_kernels(const std::string& name, int major, int minor,
                                   bool force_portable) {
  const std::string has = concatenate(name, " has compute capability ", major, ".", minor);
  if (major < 8) return {name, "", has + ", and the GPU kernels need 8.0 (Ampere) or later"};
  const bool is_hopper = major == 9 && minor == 0;
  if (is_hopper && !force_portable) {
    return {name, kHopperKernels,
            has +
                ": fused TMA + WGMMA kernels, for bfloat16, float16 and FP8 blocks; MXFP8 and "
                "NVFP4 are expanded to 16 bits; few rows take narrow tiles on mma.sync"};
  }
  return {name, kPortableKernels,
          concatenate(has, is_hopper ? ", but the portable kernels are forced" : "",
                      ": fused mma.sync kernels, for bfloat16 and float16; FP8 blocks, MXFP8 and "
                      "NVFP4 are expanded to 16 bits")};
}

}  // namespace moefuse::cuda

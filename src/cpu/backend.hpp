#pragma once

#include <memory>

#include "core/device_report.hpp"
#include "core/views.hpp"
#include "layers/backend.hpp"

namespace moefuse::cpu {

const DeviceReport& report();

// `threads` is at most how many to use; 0 leaves that to OpenMP. Results do not depend on it.
std::unique_ptr<Backend> make_backend(const Batch& batch, int threads);

}  // namespace moefuse::cpu

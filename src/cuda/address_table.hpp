#pragma once

#include "core/views.hpp"
#include "cuda/runtime.hpp"

namespace moefuse::cuda {

// The same matrices for a kernel to use. If they are discrete, their addresses are first copied to
// `table`, which is on the device and has room for them all.
ExpertMatrices with_table_on_device(const Queue& queue, ExpertMatrices matrices, void** table);

}  // namespace moefuse::cuda

#include "cuda/address_table.hpp"

#include <algorithm>

namespace moefuse::cuda {
namespace {

// Addresses travel as a kernel argument, which needs no pinned memory and no synchronisation, and
// which a CUDA graph captures by value. A launch takes longer the larger its argument is.
constexpr int kAddressesPerLaunch = 256;

struct Addresses {
  void* values[kAddressesPerLaunch];
};

__global__ void write_table_kernel(const __grid_constant__ Addresses addresses, void** table) {
  table[threadIdx.x] = addresses.values[threadIdx.x];
}

}  // namespace

ExpertMatrices with_table_on_device(const Queue& queue, ExpertMatrices matrices, void** table) {
  if (matrices.table == nullptr) return matrices;
  for (int first = 0; first < matrices.experts; first += kAddressesPerLaunch) {
    const int count = std::min(kAddressesPerLaunch, matrices.experts - first);
    Addresses addresses{};
    std::copy_n(matrices.table + first, count, addresses.values);
    launch(write_table_kernel, {1, count}, queue, addresses, table + first);
  }
  matrices.table = table;
  return matrices;
}

}  // namespace moefuse::cuda

// From shared memory to an address of any alignment, by one warp.
#pragma once

#include <cstdint>

#include "core/integers.hpp"
#include "cuda/vector.cuh"

namespace moefuse::cuda {

// L2 is slow to take part of a sector, so each end is one store of bytes, and the words between
// them fill whole sectors. This reads, and ignores, up to a sector past kMostBytes.
template <int kMostBytes>
__device__ __forceinline__ void store_unaligned(std::uint8_t* target, const Vector* shared,
                                                int bytes) {
  constexpr int kSectorBytes = 32;
  const int lane = lane_index();
  const auto head = static_cast<int>(-reinterpret_cast<std::uintptr_t>(target) % kSectorBytes);
  const int body = larger(bytes - head, 0) & -kSectorBytes;
  const auto* source = reinterpret_cast<const std::uint32_t*>(shared) + head / 4 + lane;
  auto* words = reinterpret_cast<std::uint32_t*>(target + head) + lane;
#pragma unroll
  for (int word = 0; word < kMostBytes / 4; word += kWarpSize) {
    const std::uint32_t value = __funnelshift_r(source[word], source[word + 1], 8 * head);
    if (4 * (word + lane) < body) words[word] = value;
  }
  const auto store_end = [&](int index) {
    const int byte = index < head ? index : index + body;
    const auto* values = reinterpret_cast<const std::uint8_t*>(shared);
    if (byte < bytes) store_once(target + byte, values[byte]);
  };
  store_end(lane);
  if (bytes < kMostBytes) store_end(lane + kWarpSize);
}

}  // namespace moefuse::cuda

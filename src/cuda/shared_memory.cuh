// Into and out of shared memory: asynchronous copies, and the tensor cores' fragments.
#pragma once

#include <cstdint>

#include "cuda/vector.cuh"

namespace moefuse::cuda {

using SharedAddress = std::uint32_t;

__device__ __forceinline__ SharedAddress address_of(const void* shared) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(shared));
}

// Starts to copy the first `bytes` of a vector to shared memory, and fills up with zeros. With no
// bytes, `source` may be any address.
__device__ __forceinline__ void start_copy(Vector* shared, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address_of(shared)),
               "l"(source), "r"(bytes)
               : "memory");
}

// The same for all of a vector or none. L2 fetches the rest of its line, which a later step wants.
__device__ __forceinline__ void start_copy_or_clear(SharedAddress target, const void* source,
                                                    bool copies) {
  asm volatile(
      "{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; "
      "}" ::"r"(target),
      "l"(source), "r"(static_cast<int>(copies))
      : "memory");
}

__device__ __forceinline__ void start_copy_or_clear(Vector* shared, const void* source,
                                                    bool copies) {
  start_copy_or_clear(address_of(shared), source, copies);
}

__device__ __forceinline__ void close_copy_group() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Until no more than this many are in flight.
template <int kPending>
__device__ __forceinline__ void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Loads four 8x8 fragments of 16-bit values. Lane l gives the address of row l % 8 of fragment
// l / 8, and gets columns 2 (l % 4) and 2 (l % 4) + 1 of row l / 4 of each.
__device__ __forceinline__ void load_fragments(const Vector* row, std::uint32_t* words) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address_of(row))
               : "memory");
}

// The same, but it gets rows 2 (l % 4) and 2 (l % 4) + 1 of column l / 4 of each.
__device__ __forceinline__ void load_transposed_fragments(const Vector* row, std::uint32_t* words) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address_of(row))
               : "memory");
}

// The two ways back, from Hopper on.

__device__ __forceinline__ void store_fragments(void* row, const std::uint32_t* fragments) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address_of(row)),
      "r"(fragments[0]), "r"(fragments[1]), "r"(fragments[2]), "r"(fragments[3])
      : "memory");
}

__device__ __forceinline__ void store_transposed_fragments(Vector* row, Vector words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   address_of(row)),
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

}  // namespace moefuse::cuda

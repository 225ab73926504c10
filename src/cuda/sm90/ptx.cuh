// Hopper's barrier, cluster and copy instructions. Shared memory goes by 32-bit address, the only
// form that can also name the other block of a cluster.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "cuda/shared_memory.cuh"
#include "cuda/vector.cuh"

namespace moefuse::cuda::sm90 {

// The same object in the shared memory of the cluster's block `rank`.
__device__ __forceinline__ SharedAddress address_in(int rank, const void* shared) {
  SharedAddress address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(address_of(shared)), "r"(rank));
  return address;
}

__device__ __forceinline__ int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// True in one lane of the warp. Unlike a test of the lane index, it tells ptxas that the branch has
// one thread, which lets TMA operands live in uniform registers.
__device__ __forceinline__ bool elect_one() {
  std::uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void shrink_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// An mbarrier. A phase completes when its arrivals, and any bytes announced with them, are all in.
class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address_of(this)), "r"(arrivals)
                 : "memory");
  }

  // Follows the init() calls, and precedes the cluster-wide barrier that publishes them.
  static __device__ void fence_inits() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address_of(this)) : "memory");
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address_of(this)),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's earlier cp.async copies, of words or vectors, have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address_of(this))
                 : "memory");
  }

  // These two arrive on this barrier's twin in block `rank`. They publish no writes to that block,
  // so they do without the costly cluster-scope release.
  __device__ void arrive_in(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(rank, this))
                 : "memory");
  }

  __device__ void arrive_expecting_in(int rank, int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(address_in(rank, this)),
        "r"(bytes)
        : "memory");
  }

  // Whether the latest phase of this parity has completed. On a fresh barrier, parity 1 has.
  [[nodiscard]] __device__ bool test(std::uint32_t parity) const {
    std::uint32_t done;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
        " selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(address_of(this)), "r"(parity)
        : "memory");
    return done != 0;
  }

  __device__ void wait(std::uint32_t parity) const {
#ifdef MOEFUSE_TRAP_ON_HANG
    // Faults by a store to address 0. With printf or assert, ptxas would serialise the WGMMAs in
    // flight; with trap, it would hold every role to the registers of the launch, and spill.
    constexpr long long kPatienceCycles = 10'000'000'000;
    const long long start = clock64();
    while (!sleep_on(parity)) {
      if (clock64() - start > kPatienceCycles) asm volatile("st.global.u32 [%0], 0;" ::"l"(0LL));
    }
#else
    while (!sleep_on(parity)) {
    }
#endif
  }

 private:
  // As test(), but the hardware suspends the thread for a while first if need be.
  [[nodiscard]] __device__ bool sleep_on(std::uint32_t parity) const {
    std::uint32_t done;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
        " selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(address_of(this)), "r"(parity)
        : "memory");
    return done != 0;
  }

  [[maybe_unused]] std::uint64_t state_;
};

// Writes 16 bytes to the twin of `target` in block `rank`, counted on the twin of `barrier`.
__device__ __forceinline__ void send_to(int rank, void* target, int4 value, Barrier& barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
      " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(address_in(rank, target)),
      "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(address_in(rank, &barrier))
      : "memory");
}

// The cache policy for data that a kernel touches once: it is first to leave L2.
__device__ __forceinline__ std::uint64_t evict_first() {
  std::uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// A TMA load of one box. Elements outside the map read as zero, and still count on the barrier.
__device__ __forceinline__ void load_box(void* target, const CUtensorMap& map, int3 at,
                                         Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(address_of(target)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(address_of(&barrier))
      : "memory");
}

__device__ __forceinline__ void load_box(void* target, const CUtensorMap& map, int4 at,
                                         Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(address_of(target)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(address_of(&barrier))
      : "memory");
}

__device__ __forceinline__ void load_box_once(void* target, const CUtensorMap& map, int4 at,
                                              Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(address_of(target)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(address_of(&barrier)),
      "l"(evict_first())
      : "memory");
}

constexpr std::uint16_t kBothBlocks = 0b11;

// The same, into both blocks of a pair, counted on the barrier of each.
__device__ __forceinline__ void load_box_for_pair(void* target, const CUtensorMap& map, int3 at,
                                                  Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(address_of(target)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(address_of(&barrier)), "h"(kBothBlocks)
      : "memory");
}

__device__ __forceinline__ void load_box_for_pair(void* target, const CUtensorMap& map, int4 at,
                                                  Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(address_of(target)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(address_of(&barrier)),
      "h"(kBothBlocks)
      : "memory");
}

// Copies of whole arrays, counted on the barrier like a box. Both ends are 16-byte aligned.
template <class Array>
__device__ __forceinline__ void load_array(void* target, const Array& source, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(address_of(target)),
      "l"(&source), "n"(sizeof(Array)), "r"(address_of(&barrier))
      : "memory");
}

template <class Array>
__device__ __forceinline__ void load_array_for_pair(void* target, const Array& source,
                                                    Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1], %2, [%3], %4;" ::"r"(address_of(target)),
      "l"(&source), "n"(sizeof(Array)), "r"(address_of(&barrier)), "h"(kBothBlocks)
      : "memory");
}

// The way back, for data that this kernel does not read again.
__device__ __forceinline__ void start_store_once(void* target, SharedAddress source, int bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;" ::"l"(
          target),
      "r"(source), "r"(bytes), "l"(evict_first())
      : "memory");
}

// Afterwards the sources of this thread's stores may be overwritten.
__device__ __forceinline__ void wait_until_stores_have_read() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// MMAs and TMA reach shared memory by a path of their own, which barriers alone do not order with a
// thread's earlier accesses. After this they see its writes, and cannot overtake its reads.
__device__ __forceinline__ void fence_before_async_accesses() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// An asynchronous copy of less than TMA can move.
__device__ __forceinline__ void copy_word(float* target, const float* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address_of(target)), "l"(source)
               : "memory");
}

}  // namespace moefuse::cuda::sm90

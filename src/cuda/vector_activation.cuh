// A scaled activation on eight adjacent columns of h, in every gate layout.
#pragma once

#include "core/integers.hpp"
#include "core/views.hpp"
#include "cuda/vector.cuh"
#include "numerics/activations.hpp"

namespace moefuse::cuda {

// The 16 values of z (or dz) behind eight activations are a VectorPair, as they lie in memory.
// Without a gate there are eight, and `second` stays unused.
//
// kZipped is for runs of one column, which lie like runs of eight, but zipped together.
template <class T, class Function, bool kZipped>
class VectorActivation {
 public:
  using Element = T;
  static constexpr int kInputs = Function::kInputs;
  static constexpr bool kGated = kInputs == 2;

  struct Gradients {
    VectorPair dz;
    Vector h;
    float dscale;  // these eight activations' share
  };

  VectorActivation(Function function, GateLayout layout)
      : function_(function), vectors_{larger(layout.run, kVectorElements)} {}

  // Where the pairs lie: `first` at gate_column(), `second` one run later.
  [[nodiscard]] __device__ GateLayout vector_layout() const { return vectors_; }
  [[nodiscard]] __device__ int vectors_to_second() const { return vectors_.run / kVectorElements; }

  // `load` and `store` take a distance from `first`, in vectors.
  template <class Load>
  [[nodiscard]] __device__ __forceinline__ VectorPair load_pair(Load load) const {
    return {load(0), kGated ? load(vectors_to_second()) : Vector{}};
  }
  template <class Store>
  __device__ __forceinline__ void store_pair(VectorPair pair, Store store) const {
    store(pair.first, 0);
    if constexpr (kGated) store(pair.second, vectors_to_second());
  }

  [[nodiscard]] __device__ __forceinline__ Vector forward(VectorPair z, float scale) const {
    const auto [gate, up] = separate(z);
    Floats h;
#pragma unroll
    for (int i = 0; i < kVectorElements; ++i) h[i] = scale * function_(gate[i], up[i]).value;
    return pack<T>(h);
  }

  [[nodiscard]] __device__ __forceinline__ Gradients backward(VectorPair z, float scale,
                                                              Vector packed_dh) const {
    const auto [gate, up] = separate(z);
    const Floats dh = unpack<T>(packed_dh);
    Floats h;
    Floats dgate;
    Floats dup;
    float dscale = 0.0F;
#pragma unroll
    for (int i = 0; i < kVectorElements; ++i) {
      const Point point = function_(gate[i], up[i]);
      h[i] = scale * point.value;
      dgate[i] = scale * dh[i] * point.by_gate;
      dup[i] = scale * dh[i] * point.by_up;
      dscale += dh[i] * point.value;
    }
    const VectorPair dz{pack<T>(dgate), pack<T>(dup)};
    return {kZipped ? zip(dz) : dz, pack<T>(h), dscale};
  }

 private:
  struct GateAndUp {
    Floats gate;
    Floats up;
  };

  static __device__ std::uint32_t low_halves(std::uint32_t a, std::uint32_t b) {
    return __byte_perm(a, b, 0x5410);
  }
  static __device__ std::uint32_t high_halves(std::uint32_t a, std::uint32_t b) {
    return __byte_perm(a, b, 0x7632);
  }

  static __device__ VectorPair unzip(VectorPair pair) {
    const auto [a, b] = pair;
    return {
        {low_halves(a.x, a.y), low_halves(a.z, a.w), low_halves(b.x, b.y), low_halves(b.z, b.w)},
        {high_halves(a.x, a.y), high_halves(a.z, a.w), high_halves(b.x, b.y),
         high_halves(b.z, b.w)}};
  }

  static __device__ VectorPair zip(VectorPair pair) {
    const auto [a, b] = pair;
    return {
        {low_halves(a.x, b.x), high_halves(a.x, b.x), low_halves(a.y, b.y), high_halves(a.y, b.y)},
        {low_halves(a.z, b.z), high_halves(a.z, b.z), low_halves(a.w, b.w), high_halves(a.w, b.w)}};
  }

  static __device__ __forceinline__ GateAndUp separate(VectorPair z) {
    if constexpr (kZipped) z = unzip(z);
    return {unpack<T>(z.first), unpack<T>(z.second)};
  }

  Function function_;
  GateLayout vectors_;
};

}  // namespace moefuse::cuda

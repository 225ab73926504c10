// Each activation is one function object that gives its value and its partial derivatives in FP32;
// a forward pass ignores the derivatives and the compiler drops them. Every kernel, on the CPU and
// the GPU, is instantiated for each member of ActivationFunction.
#pragma once

#include <cmath>
#include <numbers>
#include <variant>

#include "core/portability.hpp"

namespace moefuse {

// An activation without a gate takes its one input as `gate`, and ignores `up`.
struct Point {
  float value;
  float by_gate;
  float by_up;
};

MOEFUSE_HOST_DEVICE float sigmoid(float x) {
#ifdef __CUDA_ARCH__
  // One tanh.approx would do, but its absolute error of 2^-11 swamps the negative tail.
  constexpr float kLog2E = std::numbers::log2e_v<float>;
  float exponential;
  float reciprocal;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(exponential) : "f"(-kLog2E * x));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(1.0F + exponential));
  return reciprocal;
#else
  return 1.0F / (1.0F + std::exp(-x));
#endif
}

struct SwiGlu {
  static constexpr int kInputs = 2;

  MOEFUSE_HOST_DEVICE Point operator()(float gate, float up) const {
    const float s = sigmoid(gate);
    const float swish = gate * s;
    return {swish * up, (s + swish * (1.0F - s)) * up, swish};
  }
};

struct ClampedGeGlu {
  static constexpr int kInputs = 2;

  float limit;
  float alpha;
  float offset;

  // The gradient passes at equality. NaN fails both comparisons, so it is never clamped away.
  MOEFUSE_HOST_DEVICE Point operator()(float gate, float up) const {
    const bool gate_clamped = gate > limit;
    const bool up_clamped = fabsf(up) > limit;
    const float a = gate_clamped ? limit : gate;
    const float b = (up_clamped ? copysignf(limit, up) : up) + offset;
    const float s = sigmoid(alpha * a);
    const float swish = a * s;
    return {swish * b, gate_clamped ? 0.0F : (s + alpha * swish * (1.0F - s)) * b,
            up_clamped ? 0.0F : swish};
  }
};

struct GeGlu {
  static constexpr int kInputs = 2;

  // The tanh form, as (1 + tanh(u)) / 2 = sigmoid(2u), where u = sqrt(2 / pi) (x + 0.044715 x^3).
  MOEFUSE_HOST_DEVICE Point operator()(float gate, float up) const {
    constexpr float kLinear = 1.5957691216057308F;
    constexpr float kCubic = 0.044715F * kLinear;
    const float square = gate * gate;
    const float s = sigmoid(gate * (kLinear + kCubic * square));
    const float gelu = gate * s;
    return {gelu * up, (s + gelu * (1.0F - s) * (kLinear + 3.0F * kCubic * square)) * up, gelu};
  }
};

struct Relu2 {
  static constexpr int kInputs = 1;

  MOEFUSE_HOST_DEVICE Point operator()(float z, float /*up*/) const {
    const float positive = z < 0.0F ? 0.0F : z;  // unlike fmaxf, this keeps a NaN
    return {positive * positive, 2.0F * positive, 0.0F};
  }
};

using ActivationFunction = std::variant<SwiGlu, ClampedGeGlu, GeGlu, Relu2>;

// Columns of z for each column of h.
inline int inputs_of(const ActivationFunction& function) {
  return std::visit([](auto alternative) { return decltype(alternative)::kInputs; }, function);
}

// The FC1 output alternates `run` gate columns with `run` up columns. Concatenated halves are the
// case run = F, and so is an activation without a gate.
struct GateLayout {
  int run;

  [[nodiscard]] MOEFUSE_HOST_DEVICE int gate_column(int column) const {
    return column + column / run * run;
  }
};

}  // namespace moefuse

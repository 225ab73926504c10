// Gated activations. Each is one function object that gives its value and both partial derivatives
// in FP32; a forward pass ignores the derivatives and the compiler drops them.
#pragma once

#include <cmath>

#include "core/portability.hpp"

namespace moefuse {

struct GluPoint {
  float value;
  float by_gate;
  float by_up;
};

MOEFUSE_HOST_DEVICE float sigmoid(float x) {
#ifdef __CUDA_ARCH__
  // One tanh.approx would do, but its absolute error of 2^-11 swamps the negative tail.
  constexpr float kLog2E = 1.4426950408889634F;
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
  MOEFUSE_HOST_DEVICE GluPoint operator()(float gate, float up) const {
    const float s = sigmoid(gate);
    const float swish = gate * s;
    return {swish * up, (s + swish * (1.0F - s)) * up, swish};
  }
};

struct ClampedGeGlu {
  float limit;
  float alpha;
  float offset;

  // The gradient passes at equality. NaN fails both comparisons, so it is never clamped away.
  MOEFUSE_HOST_DEVICE GluPoint operator()(float gate, float up) const {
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

// The FC1 output alternates `run` gate columns with `run` up columns. Concatenated halves are the
// case run = F.
struct GateLayout {
  int run;

  [[nodiscard]] MOEFUSE_HOST_DEVICE int gate_column(int column) const {
    return column + column / run * run;
  }
};

enum class ActivationKind { kSwiGlu, kClampedGeGlu };

struct Activation {
  ActivationKind kind;
  GateLayout layout;
  ClampedGeGlu clamped;  // read by kClampedGeGlu only
};

// Calls `visit` with the activation's function object.
template <class Visitor>
void visit_glu(const Activation& activation, Visitor visit) {
  switch (activation.kind) {
    case ActivationKind::kSwiGlu:
      return visit(SwiGlu{});
    case ActivationKind::kClampedGeGlu:
      return visit(activation.clamped);
  }
}

}  // namespace moefuse

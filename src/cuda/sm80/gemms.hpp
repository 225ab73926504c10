// The GEMMs on mma.sync, one launch each.
#pragma once

#include <variant>

#include "core/blocks.hpp"
#include "core/views.hpp"
#include "cuda/call.hpp"
#include "layers/backend.hpp"
#include "numerics/microscaled_layout.hpp"

namespace moefuse::cuda::sm80 {

// On the device: where each expert's values and swizzled scales are.
struct PointerTables {
  void** values = nullptr;
  void** scales = nullptr;
};

// Quantized weights are read through the tables. Others have none.
struct PackedWeights {
  Weights weights;
  Microformat format = Microformat::kMxfp8;
  PointerTables tables[Weights::kMostParts] = {};
};

// FP8 blocks, and an atom of MXFP8 scales for each: [row blocks, width].
struct BroadcastBlocks {
  Blocks blocks;
  const ScaleAtom* atoms;
};

// What becomes of a product w[e] x[r], as in the steps of layers/backend.hpp.

struct ToMatrix {
  Matrix y;
};

struct ToActivation {
  ScaledActivation activation;
  Matrix z;
  Matrix h;
};

// Leaves dprobs in parts.
struct ToActivationGradients {
  ScaledActivation activation;
  Matrix z;
  ActivationGradients gradients;
};

struct RowProduct {
  std::variant<Matrix, BroadcastBlocks> x;
  PackedWeights w;
  Bias bias;
  std::variant<ToMatrix, ToActivation, ToActivationGradients> result;
};

struct Wide;  // see shapes.cuh
struct Narrow;

// Leaves spare rows alone. T is the compute type.
template <class Shape, class T>
void multiply_rows(const Call& call, const RowProduct& product);

// `in_runs` if the operands are RowsInRuns.
void sum_outer_products(const Call& call, const Matrix& dy, const Matrix& x,
                        const WeightGradient& dw, bool in_runs);

void sum_outer_products(const Call& call, const BroadcastBlocks& dy, const BroadcastBlocks& x,
                        const WeightGradient& dw);

}  // namespace moefuse::cuda::sm80

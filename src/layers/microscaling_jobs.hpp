// What the MXFP8 and NVFP4 steps of a back end are given.
//
// No kernel here multiplies either format. So an operand is *expanded*: each element times its
// block's scale, which the compute type holds exactly. NVFP4's tensor scale is left to the product,
// as the matrix's `amax`.
#pragma once

#include <cstdint>

#include "core/portability.hpp"
#include "core/views.hpp"
#include "numerics/microscale.hpp"
#include "numerics/microscaled_layout.hpp"

namespace moefuse {

// FP8 blocks count as MXFP8, which is what a broadcast makes of them.
inline Microformat format_of(const Recipe& recipe) {
  return recipe.kind == Recipe::kNvfp4 ? Microformat::kNvfp4 : Microformat::kMxfp8;
}

// One part of quantized weights, as it lies in memory.
inline MicroscaledTensor microscaled_part(const Weights& weights, int part, Microformat format) {
  const ExpertMatrices& values = weights.parts[part];
  const auto& [scales, across] = weights.microscales[part];
  return {format,
          values.stored.rows,
          values.stored.columns,
          /*grouped=*/false,
          /*columnwise=*/across,
          across,
          /*swizzled=*/true,
          values,
          scales};
}

// The expanded columnwise copy of a batch's matrix. Each expert's rows are completed to whole runs,
// which the Hadamard transform fills, and begin where the last expert's runs end.
struct RowsInRuns : Matrix {};

// The first row of a group in the expanded form of a grouped tensor.
MOEFUSE_HOST_DEVICE int first_expanded_row(const RowTotals& earlier, bool columnwise) {
  return columnwise ? earlier.runs * kRunValues : earlier.rows;
}

// The rowwise or the columnwise copy of a tensor, in either form or both.
struct MicroscaledCopy {
  MicroscaledTensor stored{};  // not swizzled. Its `amax` serves both forms
  ExpertMatrices expanded{};   // in the tensor's type and orientation
  bool square = false;         // NVFP4: a scale covers 16 x 16 values
  bool hadamard = false;
  int random_stream = 0;  // 0 rounds to nearest

  MOEFUSE_HOST_DEVICE explicit operator bool() const { return stored || expanded; }
};

// The tensor is a stack of matrices, none transposed, or `grouped` by the batch's experts. Its
// columns are whole blocks.
struct Microscaling {
  static constexpr int kRowwise = 0;
  static constexpr int kColumnwise = 1;

  ExpertMatrices tensor{};
  DType dtype = DType::kFloat32;
  bool grouped = false;
  Microformat format = Microformat::kMxfp8;
  const std::uint64_t* random_key = nullptr;
  MicroscaledCopy copies[2] = {};
};

// The way back from the stored form.
struct Expansion {
  MicroscaledTensor source{};
  ExpertMatrices target{};
};

// For a stack: its scales swizzled into `buffer`, one matrix after the other, and tables of where
// each matrix's values and scales then are.
struct WeightPacking {
  MicroscaledTensor source{};
  ScaleAtom* buffer = nullptr;  // without one they are swizzled already, and stay where they are
  void** value_table = nullptr;
  void** scale_table = nullptr;
};

}  // namespace moefuse

// One step of an operand's box in shared memory: 64 outputs by a step's depth, of 16-bit values
// that lie as they did in global memory. ldmatrix transposes them where need be.
#pragma once

#include "core/portability.hpp"
#include "core/views.hpp"
#include "cuda/tile.hpp"

namespace moefuse::cuda::sm80 {

constexpr int kStepDepth = 32;
constexpr int kOutputVectors = kStepDepth / kVectorElements;
constexpr int kBoxVectors = kBoxSize * kOutputVectors;

// An MMA's operands are this deep, and are loaded for this many outputs at a time.
constexpr int kFragmentSize = 16;
constexpr int kStepSlices = kStepDepth / kFragmentSize;

enum class Side { kLeft, kRight };

// With the depth of a whole box, it is the layout of TMA's 128-byte swizzle.
template <Contiguous kContiguous, int kDepth = kStepDepth>
struct BoxLayout {
  static constexpr bool kRowsAreOutputs = kContiguous == Contiguous::kDepth;
  static constexpr int kRows = kRowsAreOutputs ? kBoxSize : kDepth;
  static constexpr int kRowVectors = kBoxSize * kDepth / kVectorElements / kRows;

  // The eight rows that ldmatrix reads together lie in different banks.
  MOEFUSE_HOST_DEVICE static constexpr int index(int row, int vector) {
    constexpr int kBankVectors = 8;
    return row * kRowVectors + (vector ^ row % 8 / (kBankVectors / kRowVectors));
  }

  // The row of 8 x 8 values that a lane names to ldmatrix, so that the four registers come in the
  // order that an MMA takes them in: the left operand's by output first, the right one's by depth.
  MOEFUSE_HOST_DEVICE static constexpr int fragment_row(Side side, int fragment, int slice,
                                                        int lane) {
    const int minor = lane / 8 % 2;
    const int major = lane / 16;
    const int output = 2 * fragment + (side == Side::kLeft ? minor : major);
    const int depth = 2 * slice + (side == Side::kLeft ? major : minor);
    return kRowsAreOutputs ? index(lane % 8, depth) + 8 * output * kRowVectors
                           : index(lane % 8, output) + 8 * depth * kRowVectors;
  }
};

}  // namespace moefuse::cuda::sm80

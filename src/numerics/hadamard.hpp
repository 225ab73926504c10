// NVFP4's Hadamard transform, with Transformer Engine's fixed signs. It spreads an outlier over its
// run, and as it is orthogonal, it cancels between the two operands of a product.
#pragma once

#include "core/portability.hpp"
#include "numerics/microscale.hpp"

namespace moefuse {

struct Hadamard {
  // What an input contributes to an output.
  MOEFUSE_HOST_DEVICE static constexpr float entry(int input, int output) {
    constexpr unsigned kNegatedInputs = 0xd7e8;
    constexpr unsigned kOddParity = 0x6996;
    return ((kNegatedInputs >> input ^ kOddParity >> (input & output)) & 1U) != 0 ? -0.25F : 0.25F;
  }

  MOEFUSE_HOST_DEVICE static void apply(Run& run) {
    scale(run);
    butterflies(run);
  }

  MOEFUSE_HOST_DEVICE static void undo(Run& run) {
    butterflies(run);
    scale(run);
  }

 private:
  // Adding zero leaves no -0, as a matrix product would leave none.
  MOEFUSE_HOST_DEVICE static void scale(Run& run) {
    MOEFUSE_UNROLL
    for (int i = 0; i < kRunValues; ++i) run[i] = run[i] * entry(i, 0) + 0.0F;
  }

  MOEFUSE_HOST_DEVICE static void butterflies(Run& run) {
    MOEFUSE_UNROLL
    for (int stage = 0; stage < 4; ++stage) {
      MOEFUSE_UNROLL
      for (int i = 0; i < kRunValues; ++i) {
        const int other = i | 1 << stage;
        if (other == i) continue;
        const float difference = run[i] - run[other];
        run[i] += run[other];
        run[other] = difference;
      }
    }
  }
};

}  // namespace moefuse

// From a stored run of MXFP8 or NVFP4 to the FP32 values that it stands for.
#pragma once

#include "core/portability.hpp"
#include "core/views.hpp"
#include "numerics/hadamard.hpp"
#include "numerics/microscale.hpp"
#include "numerics/microscaled_layout.hpp"

namespace moefuse {

// Writes as much of the run as `target` has room for. What the source lacks is zero. `amax` is the
// matrix's own, or null. The tensor scale comes last, so that every sum before it is one of exact
// products, and has the same bits with and without fused multiplications.
MOEFUSE_HOST_DEVICE void dequantize_run(const MicroscaledMatrix& source, const float* amax,
                                        bool undo_hadamard, int line, int depth, bool columnwise,
                                        const Matrix& target) {
  if (line >= (columnwise ? target.columns : target.rows)) return;
  Run run;
  MOEFUSE_UNROLL
  for (int i = 0; i < kRunValues; ++i) {
    run[i] = depth + i < source.depth ? source.expanded(line, depth + i) : 0.0F;
  }
  if (undo_hadamard) Hadamard::undo(run);
  const float scale = amax != nullptr ? Nvfp4::tensor_scale(*amax) : 1.0F;
  MOEFUSE_UNROLL
  for (int i = 0; i < kRunValues; ++i) {
    if (depth + i >= (columnwise ? target.rows : target.columns)) return;
    *(columnwise ? target.at<float>(depth + i, line) : target.at<float>(line, depth + i)) =
        run[i] * scale;
  }
}

}  // namespace moefuse

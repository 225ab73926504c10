// A layer's operands under MXFP8 or NVFP4, on their way to a GEMM. Each takes its temporaries from
// the workspace when it is made.
#pragma once

#include "core/arena.hpp"
#include "core/views.hpp"
#include "layers/backend.hpp"
#include "layers/microscaling_jobs.hpp"

namespace moefuse {

// The copies of a matrix of the batch, all from one read.
class MicroscaledRows {
 public:
  struct Wanted {
    bool rowwise = false;
    bool columnwise = false;
    MicroscaledTensor kept{};  // the columnwise copy in its stored form, for a later call
    int gradient = 0;  // if it is one, which of the call's: NVFP4 may round those stochastically
  };

  MicroscaledRows() = default;
  MicroscaledRows(Arena& arena, const Batch& batch, int columns, const Wanted& wanted);

  void make_from(Backend& backend, const Matrix& matrix) const;

  // The columnwise copy, from the kept one that an earlier call made.
  void restore(Backend& backend) const;

  [[nodiscard]] const Matrix& rowwise() const {
    return job_.copies[Microscaling::kRowwise].expanded.stored;
  }
  [[nodiscard]] RowsInRuns columnwise() const {
    return {job_.copies[Microscaling::kColumnwise].expanded.stored};
  }

 private:
  Microscaling job_;
};

// Weights with blocks along the columns of `source`, which are what the product sums over. Those
// that the caller has quantized keep the blocks that they have.
class MicroscaledWeights {
 public:
  MicroscaledWeights() = default;
  MicroscaledWeights(Arena& arena, const Backend& backend, const Weights& source);

  [[nodiscard]] const Weights& prepare(Backend& backend) const;

 private:
  Weights ready_;
  Microscaling jobs_[Weights::kMostParts];
  Expansion expansions_[Weights::kMostParts];
  float* amax_ = nullptr;  // one for both parts, as the input's gradient sums over them together
};

}  // namespace moefuse

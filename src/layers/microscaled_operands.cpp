#include "layers/microscaled_operands.hpp"

#include <cstddef>
#include <cstdint>

namespace moefuse {
namespace {

float* take_amax(Arena& arena, const Batch& batch) {
  return batch.recipe.kind == Recipe::kNvfp4 ? arena.take<float>(batch.counts.experts) : nullptr;
}

void clear_amax(Backend& backend, float* amax) {
  if (amax != nullptr) backend.clear(amax, sizeof(float) * backend.batch().counts.experts);
}

ExpertMatrices take_expanded(Arena& arena, const Batch& batch, int matrices, int rows, int columns,
                             const float* amax) {
  const std::int64_t values = std::int64_t{rows} * columns;
  void* data = arena.take<std::byte>(size_of(batch.dtype) * matrices * values);
  return {{data, rows, columns, columns, amax}, matrices, values};
}

}  // namespace

MicroscaledRows::MicroscaledRows(Arena& arena, const Batch& batch, int columns,
                                 const Wanted& wanted)
    : job_{{}, batch.dtype, /*grouped=*/true, format_of(batch.recipe), batch.recipe.random_key} {
  auto& [rowwise, columnwise] = job_.copies;
  if (wanted.rowwise) {
    rowwise.stored.amax = take_amax(arena, batch);
    rowwise.expanded = take_expanded(arena, batch, 1, batch.rows, columns, rowwise.stored.amax);
  }
  columnwise.stored = wanted.kept;
  columnwise.hadamard = batch.recipe.hadamard && (wanted.columnwise || wanted.kept);
  if (wanted.columnwise) {
    if (!wanted.kept) columnwise.stored.amax = take_amax(arena, batch);
    const int rows = RowTotals::most(batch.rows, batch.counts.experts).runs * kRunValues;
    columnwise.expanded = take_expanded(arena, batch, 1, rows, columns, columnwise.stored.amax);
  }
  if (batch.recipe.stochastic && wanted.gradient != 0) {
    rowwise.random_stream = 2 * wanted.gradient - 1;
    columnwise.random_stream = 2 * wanted.gradient;
  }
}

void MicroscaledRows::make_from(Backend& backend, const Matrix& matrix) const {
  const auto& [rowwise, columnwise] = job_.copies;
  clear_amax(backend, rowwise.stored.amax);
  clear_amax(backend, columnwise.stored.amax);
  if (!matrix || (!rowwise && !columnwise)) return;
  Microscaling job = job_;
  job.tensor = {matrix, 1};
  if (job.format == Microformat::kNvfp4) backend.measure(job);
  backend.quantize(job);
}

void MicroscaledRows::restore(Backend& backend) const {
  const MicroscaledCopy& copy = job_.copies[Microscaling::kColumnwise];
  if (!copy.expanded) return;
  Expansion job{copy.stored, copy.expanded};
  job.target.stored.rows = backend.batch().rows;  // by which its patches are counted
  backend.expand(job);
}

MicroscaledWeights::MicroscaledWeights(Arena& arena, const Backend& backend, const Weights& source)
    : ready_(source) {
  const Batch& batch = backend.batch();
  const Microformat format = format_of(batch.recipe);
  const bool is_quantized = static_cast<bool>(source.microscales[0]);
  if (is_quantized && backend.reads_microscaled_weights() && !source.microscales[0].across) return;

  if (!is_quantized) amax_ = take_amax(arena, batch);
  for (int part = 0; part < source.part_count(); ++part) {
    const ExpertMatrices& matrices = source.parts[part];
    const Matrix& stored = matrices.stored;
    const ExpertMatrices expanded =
        take_expanded(arena, batch, matrices.experts, stored.rows, stored.columns,
                      is_quantized ? stored.amax : amax_);
    ready_.parts[part] = matrices.transposed ? expanded.transpose() : expanded;
    ready_.microscales[part] = {};
    if (is_quantized) {
      expansions_[part] = {microscaled_part(source, part, format), expanded};
      continue;
    }
    // Square blocks are the same both ways.
    const bool square = format == Microformat::kNvfp4;
    Microscaling& job = jobs_[part] =
        Microscaling{matrices.transposed ? matrices.transpose() : matrices, batch.dtype,
                     /*grouped=*/false, format};
    MicroscaledCopy& copy = job.copies[matrices.transposed && !square ? Microscaling::kColumnwise
                                                                      : Microscaling::kRowwise];
    copy = {{}, expanded, square};
    copy.stored.amax = amax_;
  }
}

const Weights& MicroscaledWeights::prepare(Backend& backend) const {
  clear_amax(backend, amax_);
  for (const Microscaling& job : jobs_) {
    if (job.tensor && amax_ != nullptr) backend.measure(job);
  }
  for (const Microscaling& job : jobs_) {
    if (job.tensor) backend.quantize(job);
  }
  for (const Expansion& job : expansions_) {
    if (job.source) backend.expand(job);
  }
  return ready_;
}

}  // namespace moefuse

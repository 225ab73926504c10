#include "layers/fp8_weights.hpp"

#include <cstdint>

namespace moefuse {

void take_fp8_scratch(Arena& arena, Backend& backend, const Weights& w) {
  backend.take_fp8_scratch(arena, w.part_count() * blocks_in(w.parts[0].rows()),
                           blocks_in(w.columns()));
}

Fp8Weights::Fp8Weights(Arena& arena, const Batch& batch, const Weights& source) : ready_(source) {
  for (int part = 0; part < source.part_count(); ++part) {
    const ExpertMatrices& matrices = source.parts[part];
    const bool is_quantized = static_cast<bool>(source.scales[part]);
    if (is_quantized && !matrices.transposed) continue;

    Quantization& job = jobs_[part];
    job.tensor = matrices.transposed ? matrices.transpose() : matrices;
    job.dtype = is_quantized ? DType::kFloat8 : batch.dtype;
    job.layout = {matrices.stored.columns, /*square=*/true, /*columnwise=*/matrices.transposed};

    const std::int64_t values = std::int64_t{matrices.rows()} * matrices.columns();
    job.values = arena.take<std::uint8_t>(matrices.experts * values);
    ready_.parts[part] = {{job.values, matrices.rows(), matrices.columns(), matrices.columns()},
                          matrices.experts,
                          values};
    if (is_quantized) continue;  // its scales are read through their strides

    const RowTotals totals = RowTotals::of_group(matrices.stored.rows);
    const std::int64_t scales = job.layout.scale_count(totals);
    job.scales = arena.take<float>(matrices.experts * scales);
    ready_.scales[part] = {job.scales, scales, job.layout.scale_row(totals), 1,
                           batch.recipe.power_of_two};
  }
}

const Weights& Fp8Weights::prepare(Backend& backend) const {
  for (const Quantization& job : jobs_) {
    if (job.tensor) backend.quantize(job);
  }
  return ready_;
}

}  // namespace moefuse

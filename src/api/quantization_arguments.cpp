#include "api/quantization_arguments.hpp"

#include <cstdint>

#include "api/tensor_reader.hpp"
#include "core/error.hpp"

namespace moefuse::api {
namespace {

moefuse_tensor as_stack(const moefuse_tensor& x) {
  if (x.rank != 2) return x;
  return {
      x.data,   x.dtype, x.device, 3, {1, x.shape[0], x.shape[1]}, {0, x.strides[0], x.strides[1]},
      x.experts};
}

Extent read_side(const Argument& x, int dimension, const char* name) {
  const std::int64_t size = x.tensor.shape[dimension];
  if (size < 0 || size > kMaxRows) {
    fail(Fault::kValue, x.name, ": expected ", name, " to be at most ", kMaxRows, ", got ", size);
  }
  return {name, static_cast<int>(size)};
}

bool is_square(int format) {
  if (format != MOEFUSE_FP8_1X128 && format != MOEFUSE_FP8_128X128) {
    fail(Fault::kValue, "format: expected a moefuse_format, got ", format);
  }
  return format == MOEFUSE_FP8_128X128;
}

}  // namespace

QuantizationArguments::QuantizationArguments(const moefuse_quantization& source) {
  const moefuse_tensor stack = as_stack(source.x);
  const Argument x{"x", stack};
  const Argument counts{"counts", source.counts};
  if (counts.present()) require_rank({"x", source.x}, 2, "[R, C], as there are counts");
  require_rank(x, 3, "[R, C] or [E, R, C]");
  const Extent matrices{"E", read_expert_count(x)};
  const Extent rows = read_side(x, 1, "R");
  const Extent columns = read_side(x, 2, "C");
  batch.device = read_device(x);
  batch.dtype = require_type(x, {DType::kBFloat16, DType::kFloat16, DType::kFloat32},
                             "bfloat16, float16 or float32");
  batch.rows = rows.size;
  batch.recipe = {/*fp8_blocks=*/true, source.fp32_scales == 0};
  batch.stacked = matrices.size;

  const TensorReader reader(batch);
  RowTotals totals = RowTotals::of_group(rows.size);
  if (counts.present()) {
    require_rank(counts, 1, "[E]");
    batch = reader.batch(source.counts, {"E", read_expert_count(counts)});
    totals = RowTotals::most(rows.size, batch.counts.experts);
  }
  job.dtype = batch.dtype;
  job.grouped = counts.present();
  job.layout = {columns.size, is_square(source.format), source.columnwise != 0};

  const std::int64_t values = std::int64_t{rows.size} * columns.size * matrices.size;
  const std::int64_t scales = job.layout.scale_count(totals) * matrices.size;
  job.values =
      static_cast<std::uint8_t*>(reader.array({"data", source.data}, DType::kFloat8, values));
  job.scales =
      static_cast<float*>(reader.array({"scales", source.scales}, DType::kFloat32, scales));
  scale_bytes = scales * sizeof(float);
  if (values == 0) return;

  job.tensor = reader.stack(x, matrices, rows, columns);
  if (!job.tensor.transposed) return;
  if (job.grouped) fail(Fault::kValue, "x: expected contiguous rows, as there are counts");
  // One orientation of a matrix is the other of its transpose, byte for byte.
  job.tensor = job.tensor.transpose();
  job.layout = {rows.size, job.layout.square, !job.layout.columnwise};
}

}  // namespace moefuse::api

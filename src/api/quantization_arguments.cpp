#include "api/quantization_arguments.hpp"

#include <cstdint>
#include <optional>

#include "core/error.hpp"

namespace moefuse::api {
namespace {

moefuse_tensor as_stack(const moefuse_tensor& x) {
  if (x.rank != 2) return x;
  return {
      x.data,   x.dtype, x.device, 3, {1, x.shape[0], x.shape[1]}, {0, x.strides[0], x.strides[1]},
      x.experts};
}

Extent read_side(std::int64_t size, const char* name) {
  if (size < 0 || size > kMaxRows) {
    fail(Fault::kValue, "x: expected ", name, " to be at most ", kMaxRows, ", got ", size);
  }
  return {name, static_cast<int>(size)};
}

// None for the FP8 block formats.
std::optional<Microformat> read_microformat(int format) {
  if (format == MOEFUSE_FP8_1X128 || format == MOEFUSE_FP8_128X128) return std::nullopt;
  if (format == MOEFUSE_MXFP8_1X32) return Microformat::kMxfp8;
  if (format == MOEFUSE_NVFP4_1X16 || format == MOEFUSE_NVFP4_16X16) return Microformat::kNvfp4;
  fail(Fault::kValue, "format: expected a moefuse_format, got ", format);
}

MicroscaledTensor microscaled_like(const QuantizedShape& shape, Microformat format, bool columnwise,
                                   bool transposed) {
  const bool across = columnwise && format == Microformat::kMxfp8 && !transposed;
  return {format, shape.rows.size, shape.columns.size, shape.grouped, columnwise, across};
}

Batch on_device_of(const Argument& argument) {
  Batch batch;
  batch.device = read_device(argument);
  return batch;
}

QuantizedShape shape_of(const moefuse_quantization& source) {
  const moefuse_tensor stack = as_stack(source.x);
  const Argument x{"x", stack};
  if (source.counts.dtype != MOEFUSE_ABSENT) {
    require_rank({"x", source.x}, 2, "[R, C], as there are counts");
  }
  require_rank(x, 3, "[R, C] or [E, R, C]");
  Batch batch = on_device_of(x);
  batch.dtype = require_type(x, {DType::kBFloat16, DType::kFloat16, DType::kFloat32},
                             "bfloat16, float16 or float32");
  batch.recipe.power_of_two = source.fp32_scales == 0;
  return {batch, source.counts, stack.shape[0], stack.shape[1], stack.shape[2]};
}

void refuse_unless(bool applies, bool is_set, const char* name, const char* only) {
  if (is_set && !applies) fail(Fault::kValue, name, ": expected only ", only);
}

void check_options(const moefuse_quantization& source, Direction direction) {
  const std::optional<Microformat> format = read_microformat(source.format);
  const bool is_nvfp4 = format == Microformat::kNvfp4;
  const bool reads = direction != Direction::kQuantize;
  refuse_unless(!format, source.fp32_scales != 0, "FP32 scales", "for an FP8 block format");
  refuse_unless(is_nvfp4 && source.columnwise != 0, source.hadamard != 0, "hadamard",
                "for columnwise NVFP4");
  refuse_unless(is_nvfp4, source.random_key.dtype != MOEFUSE_ABSENT, "stochastic rounding",
                "for NVFP4");
  refuse_unless(is_nvfp4, source.amax.dtype != MOEFUSE_ABSENT, "amax", "for NVFP4");
  refuse_unless(format && reads, source.swizzled != 0, "swizzled",
                "for dequantizing MXFP8 or NVFP4");
  refuse_unless(format == Microformat::kMxfp8 && source.columnwise != 0 && reads,
                source.transposed != 0, "transposed", "for dequantizing columnwise MXFP8");
}

}  // namespace

QuantizedShape::QuantizedShape(const Batch& without_counts, const moefuse_tensor& counts,
                               std::int64_t its_matrices, std::int64_t its_rows,
                               std::int64_t its_columns)
    : batch(without_counts),
      matrices{"E", read_expert_count("x", its_matrices)},
      rows(read_side(its_rows, "R")),
      columns(read_side(its_columns, "C")),
      grouped(counts.dtype != MOEFUSE_ABSENT),
      totals(RowTotals::of_group(rows.size)) {
  batch.rows = rows.size;
  batch.stacked = matrices.size;
  if (!grouped) return;
  const Argument argument{"counts", counts};
  require_rank(argument, 1, "[E]");
  if (matrices.size != 1) {
    fail(Fault::kValue, "x: expected one matrix, as there are counts, got ", matrices.size);
  }
  batch = TensorReader(batch).batch(counts, {"E", read_expert_count(argument)});
  totals = RowTotals::most(rows.size, batch.counts.experts);
}

QuantizationArguments::QuantizationArguments(const moefuse_quantization& source,
                                             Direction direction)
    : shape(shape_of(source)), columnwise(source.columnwise != 0) {
  check_options(source, direction);
  if (direction == Direction::kDequantize) {
    require_type({"x", source.x}, {DType::kFloat32}, "float32");
    if (source.x.experts != nullptr) {
      fail(Fault::kValue, "x: expected one tensor, got a discrete one");
    }
  }
  ExpertMatrices tensor;
  if (shape.rows.size > 0 && shape.columns.size > 0) {
    tensor = TensorReader(shape.batch)
                 .stack({"x", as_stack(source.x)}, shape.matrices, shape.rows, shape.columns);
  }
  if (tensor.transposed && (shape.grouped || read_microformat(source.format))) {
    fail(Fault::kValue, "x: expected contiguous rows, ",
         shape.grouped ? "as there are counts" : "for MXFP8 and NVFP4");
  }
  read_microformat(source.format) ? read_microscaled(source, tensor, direction)
                                  : read_fp8(source, tensor);
}

void QuantizationArguments::read_fp8(const moefuse_quantization& source,
                                     const ExpertMatrices& tensor) {
  const TensorReader reader(shape.batch);
  const QuantizedLayout layout{shape.columns.size, source.format == MOEFUSE_FP8_128X128,
                               columnwise};
  const std::int64_t count = shape.total([&](auto totals) { return layout.scale_count(totals); });
  const std::int64_t value_bytes =
      shape.total([&](auto totals) { return std::int64_t{totals.rows} * layout.columns; });
  void* values = reader.array({"data", source.data}, DType::kFloat8, value_bytes);
  void* scales = reader.array({"scales", source.scales}, DType::kFloat32, count);
  fp8_scale_bytes = count * sizeof(float);
  fp8 = {tensor,
         shape.batch.dtype,
         shape.grouped,
         layout,
         static_cast<std::uint8_t*>(values),
         static_cast<float*>(scales)};
  if (!tensor.transposed) return;
  // One orientation of a matrix is the other of its transpose, byte for byte.
  fp8.tensor = tensor.transpose();
  fp8.layout = {shape.rows.size, layout.square, !layout.columnwise};
}

void QuantizationArguments::read_microscaled(const moefuse_quantization& source,
                                             const ExpertMatrices& tensor, Direction direction) {
  const TensorReader reader(shape.batch);
  const Microformat format = read_microformat(source.format).value_or(Microformat::kMxfp8);
  const bool is_nvfp4 = format == Microformat::kNvfp4;
  // A broadcast gives MXFP8 of any width.
  if ((is_nvfp4 || direction == Direction::kQuantize) &&
      shape.columns.size % block_size(format) != 0) {
    fail(Fault::kValue, "x: expected C to be a multiple of ", block_size(format), " for ",
         is_nvfp4 ? "NVFP4" : "MXFP8", ", got ", shape.columns.size);
  }
  MicroscaledTensor stored = microscaled_like(shape, format, columnwise, source.transposed != 0);
  stored.swizzled = source.swizzled != 0;
  const std::int64_t value_bytes =
      shape.total([&](auto totals) { return stored.value_bytes(totals); });
  const std::int64_t scale_bytes =
      shape.total([&](auto totals) { return stored.scale_bytes(totals); });
  void* values = reader.array({"data", source.data}, element_type(format), value_bytes);
  void* scales = reader.array({"scales", source.scales}, DType::kUInt8, scale_bytes);
  stored.place(values, scales, shape.matrices.size);
  if (is_nvfp4) {
    stored.amax =
        static_cast<float*>(reader.array({"amax", source.amax}, DType::kFloat32, shape.groups()));
  }
  microscaling = Microscaling{tensor, shape.batch.dtype, shape.grouped, format,
                              reader.random_key(source.random_key)};
  const int way = columnwise ? Microscaling::kColumnwise : Microscaling::kRowwise;
  microscaling.copies[way] = {stored,
                              {},
                              source.format == MOEFUSE_NVFP4_16X16,
                              source.hadamard != 0,
                              microscaling.random_key != nullptr ? 1 + way : 0};
}

ScaleConversionArguments::ScaleConversionArguments(const moefuse_scale_conversion& source)
    : shape(on_device_of({"scales", source.scales}), source.counts, source.matrices, source.rows,
            source.columns) {
  const TensorReader reader(shape.batch);
  const Argument scales{"scales", source.scales};
  const bool columnwise = source.columnwise != 0;
  const std::optional<Microformat> format = read_microformat(source.format);
  microscaled = microscaled_like(shape, format.value_or(Microformat::kMxfp8), columnwise, !format);
  target_bytes = shape.total([&](auto totals) { return microscaled.scale_bytes(totals); });
  target = static_cast<ScaleAtom*>(
      reader.array({"swizzled", source.swizzled}, DType::kUInt8, target_bytes));
  if (format) {
    microscaled.place(nullptr, reader.array(scales, DType::kUInt8, target_bytes),
                      shape.matrices.size);
    return;
  }
  const QuantizedLayout layout{shape.columns.size, source.format == MOEFUSE_FP8_128X128,
                               columnwise};
  const std::int64_t count = shape.total([&](auto totals) { return layout.scale_count(totals); });
  fp8_scales = static_cast<const float*>(reader.array(scales, DType::kFloat32, count));
  fp8_layout = layout;
  is_fp8 = true;
}

WeightPackingArguments::WeightPackingArguments(const moefuse_weight_packing& source)
    : batch(on_device_of({"data", source.data})) {
  const Argument data{"data", source.data};
  const std::optional<Microformat> format = read_microformat(source.format);
  if (!format) fail(Fault::kValue, "format: expected MXFP8 or NVFP4, got FP8 blocks");
  require_rank(data, 3, "[E, rows, bytes]");
  const Extent experts{"E", read_expert_count(data)};
  const Extent rows = read_side(source.data.shape[1], "rows");
  const Extent bytes = read_side(source.data.shape[2], "bytes");
  const bool across = source.columnwise != 0 && format == Microformat::kMxfp8;
  MicroscaledTensor& tensor = job.source = {*format,
                                            rows.size,
                                            bytes.size * values_per_byte(*format),
                                            /*grouped=*/false,
                                            across,
                                            across,
                                            source.swizzled != 0};

  const TensorReader reader(batch);
  tensor.values = reader.byte_matrices(data, element_type(*format), experts, rows, bytes);
  tensor.scales = reader.microscales({"scales", source.scales}, tensor, experts);
  const std::int64_t buffer_bytes =
      tensor.scale_bytes(RowTotals::of_group(rows.size)) * experts.size;
  job.buffer =
      static_cast<ScaleAtom*>(reader.array({"buffer", source.buffer}, DType::kUInt8, buffer_bytes));
  job.value_table = static_cast<void**>(
      reader.array({"pointers", source.pointers}, DType::kInt64, std::int64_t{2} * experts.size));
  job.scale_table = job.value_table + experts.size;
}

}  // namespace moefuse::api

// The part of TensorReader that reads quantized weights, and a recipe's blocks.
#include <cstdint>

#include "api/tensor_reader.hpp"
#include "core/error.hpp"
#include "layers/microscaling_jobs.hpp"

namespace moefuse::api {

static_assert(sizeof(Block) == MOEFUSE_BLOCK_BYTES);
static_assert(kept_block_bytes(Microformat::kMxfp8) == MOEFUSE_BLOCK_BYTES &&
              kept_block_bytes(Microformat::kNvfp4) == MOEFUSE_NVFP4_BLOCK_BYTES);

Weights TensorReader::weights(const WeightArguments& weight, Extent experts, Extent rows,
                              Extent columns) const {
  const Argument& values = weight.values;
  if (!weight.scales.present()) {
    if (values.tensor.dtype == MOEFUSE_FLOAT8_E4M3) {
      fail(Fault::kType, values.name, ": expected ", name_of(batch_.dtype),
           ", as x, or a quantized weight, got float8_e4m3fn without scales");
    }
    return {{stack(values, experts, rows, columns)}};
  }
  require_rank(values, 3, "[E, out, in], to go with its scales");
  const DType dtype = require_type(values, {DType::kFloat8, DType::kUInt8},
                                   "float8_e4m3fn or uint8, as it has scales");
  const bool has_byte_scales = size_of(type_of(weight.scales)) == 1;
  const Recipe::Kind of_e4m3 = has_byte_scales ? Recipe::kMxfp8 : Recipe::kFp8Blocks;
  const Recipe::Kind kind = dtype == DType::kUInt8 ? Recipe::kNvfp4 : of_e4m3;
  require_recipe(values, kind);
  require_device(values);
  return kind == Recipe::kFp8Blocks ? fp8_weights(weight, experts, rows, columns)
                                    : microscaled_weights(weight, experts, rows, columns);
}

Weights TensorReader::microscaled_weights(const WeightArguments& weight, Extent experts,
                                          Extent rows, Extent columns) const {
  const Microformat format = format_of(batch_.recipe);
  const int per_byte = values_per_byte(format);
  if (per_byte > 1) {
    Extent& packed = weight.values.tensor.strides[2] == 1 ? columns : rows;
    packed = {"bytes", packed.size / per_byte};
  }
  ExpertMatrices matrices = read_expert_matrices(weight.values, experts, rows, columns);
  Matrix& stored = matrices.stored;
  stored.columns *= per_byte;
  if (format == Microformat::kNvfp4) {
    stored.amax = static_cast<const float*>(array(weight.amax, DType::kFloat32, experts.size));
  }
  // The scales have fewer rows than the values only if blocks run down the columns.
  const bool across = format == Microformat::kMxfp8 && weight.scales.tensor.shape[1] < stored.rows;
  const MicroscaledTensor like{format, stored.rows, stored.columns, /*grouped=*/false,
                               across, across};
  return {{matrices}, false, {}, {{microscales(weight.scales, like, experts), across}}};
}

Weights TensorReader::fp8_weights(const WeightArguments& weight, Extent experts, Extent rows,
                                  Extent columns) const {
  const Argument& scales = weight.scales;
  const ExpertMatrices matrices = read_expert_matrices(weight.values, experts, rows, columns);

  require_device(scales);
  require_type(scales, {DType::kFloat32}, "float32");
  const void* data = read_data(
      scales,
      {experts, {"row blocks", blocks_in(rows.size)}, {"column blocks", blocks_in(columns.size)}},
      sizeof(float));
  const auto stride = [&](int dimension) {
    return scales.tensor.shape[dimension] > 1 ? scales.tensor.strides[dimension] : 0;
  };
  return {{matrices}, false, {{static_cast<const float*>(data), stride(0), stride(1), stride(2)}}};
}

Blocks TensorReader::blocks(const Argument& argument, Extent experts, int columns,
                            int parts) const {
  if (!argument.present() || batch_.recipe.is_microscaling()) return {};
  require_recipe(argument, Recipe::kFp8Blocks);
  require_device(argument);
  require_type(argument, {DType::kUInt8}, "FP8 blocks (uint8)");
  const int width = parts * blocks_in(columns);
  void* data = read_data(argument,
                         {{"row blocks", most_row_blocks(batch_.rows, experts.size)},
                          {"column blocks", width},
                          {"bytes", MOEFUSE_BLOCK_BYTES}},
                         kVectorBytes);
  const moefuse_tensor& tensor = argument.tensor;
  const std::int64_t stride =
      tensor.shape[0] > 1 ? tensor.strides[0] : std::int64_t{width} * MOEFUSE_BLOCK_BYTES;
  const bool are_whole = tensor.strides[2] == 1 && stride % MOEFUSE_BLOCK_BYTES == 0 &&
                         (width == 1 || tensor.strides[1] == MOEFUSE_BLOCK_BYTES);
  if (data != nullptr && (!are_whole || stride / MOEFUSE_BLOCK_BYTES < width)) {
    fail(Fault::kValue, argument.name, ": expected contiguous rows of blocks, got strides ",
         bracketed(tensor.strides, 3));
  }
  return {static_cast<Block*>(data), width, stride / MOEFUSE_BLOCK_BYTES};
}

// Its values, its scales and its experts' amax follow one another, each with room for any counts.
MicroscaledTensor TensorReader::kept(const Argument& argument, Extent experts, int columns) const {
  if (!argument.present() || !batch_.recipe.is_microscaling()) return {};
  const Microformat format = format_of(batch_.recipe);
  const std::int64_t squares =
      std::int64_t{most_row_blocks(batch_.rows, experts.size)} * blocks_in(columns);
  const std::int64_t bytes = squares * kept_block_bytes(format);
  auto* data = static_cast<std::uint8_t*>(
      array(argument, DType::kUInt8, bytes + std::int64_t{sizeof(float)} * experts.size));
  MicroscaledTensor tensor{format,
                           batch_.rows,
                           columns,
                           /*grouped=*/true,
                           /*columnwise=*/true,
                           /*across=*/format == Microformat::kMxfp8};
  tensor.place(data, data + squares * kBlockSize * kBlockSize / values_per_byte(format), 1);
  if (format == Microformat::kNvfp4) tensor.amax = reinterpret_cast<float*>(data + bytes);
  return tensor;
}

ExpertMatrices TensorReader::byte_matrices(const Argument& argument, DType dtype, Extent experts,
                                           Extent rows, Extent columns) const {
  const moefuse_tensor& tensor = argument.tensor;
  require_rank(argument, 3, "[E, rows, bytes]");
  require_device(argument);
  require_type(argument, {dtype}, name_of(dtype));
  require_shape(argument, {experts, rows, columns});
  const ExpertMatrices matrices{{tensor.experts != nullptr ? tensor.experts[0] : tensor.data,
                                 rows.size, columns.size, columns.size},
                                experts.size,
                                tensor.strides[0],
                                false,
                                tensor.experts};
  if (rows.size == 0 || columns.size == 0) return matrices;
  if ((rows.size > 1 && tensor.strides[1] != columns.size) ||
      (columns.size > 1 && tensor.strides[2] != 1)) {
    fail(Fault::kValue, argument.name, ": expected contiguous matrices, got strides ",
         bracketed(tensor.strides, 3));
  }
  for (int expert = 0; expert < experts.size; ++expert) {
    require_aligned(argument, matrices.stored_by<std::uint8_t>(expert).data, kVectorBytes);
  }
  return matrices;
}

ExpertMatrices TensorReader::microscales(const Argument& argument, const MicroscaledTensor& tensor,
                                         Extent experts) const {
  const MicroscaledMatrix like = tensor.matrix_at(nullptr, 0, nullptr, tensor.rows);
  const Extent lines{"padded lines", round_up(like.lines, ScaleAtom::kLines)};
  const Extent blocks{"padded blocks", round_up(like.blocks(), ScaleAtom::kBlocks)};
  const bool is_e4m3 =
      tensor.format == Microformat::kNvfp4 && argument.tensor.dtype == MOEFUSE_FLOAT8_E4M3;
  return byte_matrices(argument, is_e4m3 ? DType::kFloat8 : DType::kUInt8, experts,
                       tensor.across ? blocks : lines, tensor.across ? lines : blocks);
}

void TensorReader::require_recipe(const Argument& argument, Recipe::Kind kind) const {
  if (batch_.recipe.kind == kind) return;
  const char* got = kind == Recipe::kFp8Blocks ? "FP8 blocks" : name_of(kind);
  if (!batch_.recipe) {
    fail(Fault::kType, argument.name, ": expected ", name_of(batch_.dtype),
         ", as there is no recipe, got ", got);
  }
  fail(Fault::kType, argument.name, ": expected ", name_of(batch_.dtype), " or the format of the ",
       name_of(batch_.recipe.kind), " recipe, got ", got);
}

}  // namespace moefuse::api

#include "api/tensor_reader.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <limits>
#include <string>
#include <vector>

#include "core/error.hpp"
#include "layers/microscaling_jobs.hpp"

namespace moefuse::api {
namespace {

static_assert(kCpuDevice == MOEFUSE_CPU);
static_assert(sizeof(Block) == MOEFUSE_BLOCK_BYTES);
static_assert(kept_block_bytes(Microformat::kMxfp8) == MOEFUSE_BLOCK_BYTES &&
              kept_block_bytes(Microformat::kNvfp4) == MOEFUSE_NVFP4_BLOCK_BYTES);
static_assert(int{Recipe::kFp8Blocks} == MOEFUSE_FP8_BLOCK &&
              int{Recipe::kMxfp8} == MOEFUSE_MXFP8 && int{Recipe::kNvfp4} == MOEFUSE_NVFP4);

// The depth of an FP8 MMA, a block of MXFP8, and a vector of NVFP4.
constexpr int kQuantizedWidthStep = 32;

struct NamedType {
  int code;
  DType dtype;
  const char* name;
};

constexpr std::array<NamedType, 8> kTypes{{{MOEFUSE_BFLOAT16, DType::kBFloat16, "bfloat16"},
                                           {MOEFUSE_FLOAT16, DType::kFloat16, "float16"},
                                           {MOEFUSE_FLOAT32, DType::kFloat32, "float32"},
                                           {MOEFUSE_FLOAT64, DType::kFloat64, "float64"},
                                           {MOEFUSE_INT32, DType::kInt32, "int32"},
                                           {MOEFUSE_INT64, DType::kInt64, "int64"},
                                           {MOEFUSE_FLOAT8_E4M3, DType::kFloat8, "float8_e4m3fn"},
                                           {MOEFUSE_UINT8, DType::kUInt8, "uint8"}}};

const NamedType& type_of(const Argument& argument) {
  for (const NamedType& type : kTypes) {
    if (type.code == argument.tensor.dtype) return type;
  }
  fail(Fault::kType, argument.name, ": expected a moefuse_dtype, got ", argument.tensor.dtype);
}

const char* name_of(DType dtype) {
  return std::find_if(kTypes.begin(), kTypes.end(), [&](auto type) { return type.dtype == dtype; })
      ->name;
}

std::string device_name(int device) {
  return device == kCpuDevice ? "cpu" : concatenate("cuda:", device);
}

template <class Iterator, class Projection>
std::string bracketed(Iterator begin, Iterator end, Projection project) {
  std::string text;
  for (Iterator item = begin; item != end; ++item) {
    text += concatenate(item == begin ? "" : ", ", project(*item));
  }
  return "[" + text + "]";
}

std::string bracketed(const std::int64_t* values, std::int64_t count) {
  return bracketed(values, values + count, [](std::int64_t value) { return value; });
}

std::string shape_of(const moefuse_tensor& tensor) {
  if (tensor.rank < 0 || tensor.rank > MOEFUSE_MAX_RANK) {
    return concatenate(tensor.rank, " dimensions");
  }
  return bracketed(tensor.shape, tensor.rank);
}

void require_shape(const Argument& argument, std::initializer_list<Extent> extents) {
  const moefuse_tensor& tensor = argument.tensor;
  const auto matches = [](Extent extent, std::int64_t size) { return extent.size == size; };
  if (tensor.rank != static_cast<std::int64_t>(extents.size()) ||
      !std::equal(extents.begin(), extents.end(), tensor.shape, matches)) {
    fail(Fault::kValue, argument.name, ": expected shape ",
         bracketed(extents.begin(), extents.end(), [](Extent extent) { return extent.name; }),
         " = ",
         bracketed(extents.begin(), extents.end(), [](Extent extent) { return extent.size; }),
         ", got ", shape_of(tensor));
  }
}

void* require_aligned(const Argument& argument, void* data, std::size_t alignment) {
  if (data == nullptr || reinterpret_cast<std::uintptr_t>(data) % alignment != 0) {
    fail(Fault::kValue, argument.name, ": expected data aligned to ", alignment,
         " bytes, got address ", data);
  }
  return data;
}

// The data of a vector or matrix, or null if it is empty.
void* read_data(const Argument& argument, std::initializer_list<Extent> extents,
                std::size_t alignment) {
  require_shape(argument, extents);
  if (argument.tensor.experts != nullptr) {
    fail(Fault::kValue, argument.name, ": expected null experts, as it is no weight, got an array");
  }
  if (argument.tensor.shape[0] == 0) return nullptr;  // only R can be 0, and it comes first
  return require_aligned(argument, argument.tensor.data, alignment);
}

// The stride of a dimension that steps over at least `least` elements. If the dimension has one
// entry or none, frameworks report any stride for it, and none is ever applied.
std::int64_t outer_stride(const Argument& argument, int dimension, std::int64_t least,
                          std::int64_t most) {
  const moefuse_tensor& tensor = argument.tensor;
  if (tensor.shape[dimension] <= 1) return least;
  const std::int64_t stride = tensor.strides[dimension];
  const int step = size_of(type_of(argument).dtype) == 1 ? kVectorBytes : kVectorElements;
  if (stride < least || stride > most || stride % step != 0) {
    fail(Fault::kValue, argument.name, ": expected stride ", dimension, " to be a multiple of ",
         step, " from ", least, " to ", most, ", got strides ",
         bracketed(tensor.strides, tensor.rank));
  }
  return stride;
}

// A BLAS takes a stride as an int, and TMA as 40 bits of bytes.
constexpr std::int64_t kMaxRowStride = std::numeric_limits<int>::max();
constexpr std::int64_t kMaxExpertStride = (std::int64_t{1} << 39) - 1;

ExpertMatrices read_expert_matrices(const Argument& argument, Extent experts, Extent rows,
                                    Extent columns) {
  const moefuse_tensor& tensor = argument.tensor;
  require_shape(argument, {experts, rows, columns});
  const bool transposed = tensor.strides[2] != 1;
  if (transposed && tensor.strides[1] != 1) {
    fail(Fault::kValue, argument.name,
         ": expected one of the last two dimensions contiguous, got strides ",
         bracketed(tensor.strides, 3));
  }
  if (transposed) std::swap(rows, columns);
  const auto stored_at = [&](void* data) -> Matrix {
    return {require_aligned(argument, data, kVectorBytes), rows.size, columns.size,
            outer_stride(argument, transposed ? 2 : 1, columns.size, kMaxRowStride)};
  };

  void* const* table = tensor.experts;
  if (table == nullptr) {
    return {stored_at(tensor.data), experts.size,
            outer_stride(argument, 0, columns.size, kMaxExpertStride), transposed};
  }
  for (int expert = 0; expert < experts.size; ++expert) {
    require_aligned(argument, table[expert], kVectorBytes);
  }
  void* lowest = *std::min_element(table, table + experts.size, std::less{});
  return {stored_at(lowest), experts.size, 0, transposed, table};
}

// Experts may share a weight, but their tiles would race for a shared gradient.
void require_distinct_addresses(const Argument& argument, const ExpertMatrices& matrices) {
  std::vector<void*> sorted(matrices.table, matrices.table + matrices.experts);
  std::sort(sorted.begin(), sorted.end(), std::less{});
  if (const auto twice = std::adjacent_find(sorted.begin(), sorted.end()); twice != sorted.end()) {
    fail(Fault::kValue, argument.name, ": expected a matrix for each expert, got address ", *twice,
         " twice");
  }
}

void check_host_counts(const Counts& counts, int rows) {
  std::int64_t sum = 0;
  for (int expert = 0; expert < counts.experts; ++expert) {
    if (counts[expert] < 0 || counts[expert] > rows) {
      fail(Fault::kValue, "counts[", expert, "]: expected 0 to ", rows, " (the rows of x), got ",
           counts[expert]);
    }
    sum += counts[expert];
  }
  if (sum > rows) {
    fail(Fault::kValue, "counts: expected a sum of at most ", rows, " (the rows of x), got ", sum);
  }
}

const char* name_of(Recipe::Kind kind) {
  return std::array{"no", "FP8 block", "MXFP8", "NVFP4"}[kind];
}

}  // namespace

Recipe read_recipe(const moefuse_recipe& recipe) {
  if (recipe.kind < MOEFUSE_NO_RECIPE || recipe.kind > MOEFUSE_NVFP4) {
    fail(Fault::kValue, "recipe: expected a moefuse_recipe_kind, got ", recipe.kind);
  }
  const bool is_nvfp4 = recipe.kind == MOEFUSE_NVFP4;
  return {static_cast<Recipe::Kind>(recipe.kind), recipe.fp32_scales == 0,
          is_nvfp4 && recipe.no_hadamard == 0, is_nvfp4 && recipe.no_stochastic_rounding == 0};
}

DType require_type(const Argument& argument, std::initializer_list<DType> allowed,
                   const char* expected) {
  const NamedType& type = type_of(argument);
  if (std::find(allowed.begin(), allowed.end(), type.dtype) == allowed.end()) {
    fail(Fault::kType, argument.name, ": expected ", expected, ", got ", type.name);
  }
  return type.dtype;
}

int read_device(const Argument& argument) {
  if (argument.tensor.device < kCpuDevice) {
    fail(Fault::kValue, argument.name, ": expected MOEFUSE_CPU or a CUDA device number, got ",
         argument.tensor.device);
  }
  return argument.tensor.device;
}

void require_rank(const Argument& argument, int rank, const char* layout) {
  if (argument.present() && argument.tensor.rank == rank) return;
  fail(Fault::kValue, argument.name, ": expected shape ", layout, ", got ",
       argument.present() ? shape_of(argument.tensor) : "no tensor");
}

int read_expert_count(const Argument& weights) {
  return read_expert_count(weights.name, weights.tensor.shape[0]);
}

int read_expert_count(const char* name, std::int64_t experts) {
  if (experts < 1 || experts > kMaxExperts) {
    fail(Fault::kValue, name, ": expected 1 to ", kMaxExperts, " experts, got ", experts);
  }
  return static_cast<int>(experts);
}

void require_input_of(const Argument& gradient, const Argument& input) {
  if (!gradient.present()) return;
  if (!input.present()) {
    fail(Fault::kValue, gradient.name, ": expected none, as ", input.name,
         " is absent, got a tensor");
  }
  if (size_of(type_of(input).dtype) == 1) return;  // its gradient has the compute type
  require_type(gradient, {type_of(input).dtype}, type_of(input).name);
}

TensorReader::TensorReader(const moefuse_tensor& x, const moefuse_recipe& recipe) {
  const Argument argument{"x", x};
  require_rank(argument, 2, "[R, columns]");
  if (x.shape[0] < 0 || x.shape[0] > kMaxRows) {
    fail(Fault::kValue, "x: expected at most ", kMaxRows, " rows, got ", x.shape[0]);
  }
  batch_.device = read_device(argument);
  batch_.recipe = read_recipe(recipe);
  batch_.rows = static_cast<int>(x.shape[0]);
  batch_.dtype = x.device == kCpuDevice
                     ? require_type(argument, {DType::kBFloat16, DType::kFloat16, DType::kFloat32},
                                    "bfloat16, float16 or float32")
                     : require_type(argument, {DType::kBFloat16, DType::kFloat16},
                                    "bfloat16 or float16 on a GPU (cast it, or use autocast)");
}

int TensorReader::width(const Argument& argument, int dimension, const char* name,
                        int copies) const {
  const moefuse_tensor& tensor = argument.tensor;
  const bool is_packed =
      tensor.dtype == MOEFUSE_UINT8 && dimension == (tensor.strides[2] == 1 ? 2 : 1);
  const std::int64_t size =
      std::min<std::int64_t>(tensor.shape[dimension], kMaxExpertStride) * (is_packed ? 2 : 1);
  const int step = copies * (batch_.recipe ? kQuantizedWidthStep : kVectorElements);
  const int most = copies * kMaxWidth;
  if (size < step || size > most || size % step != 0) {
    fail(Fault::kValue, argument.name, ": expected ", name, " to be a multiple of ", step, " from ",
         step, " to ", most,
         batch_.recipe ? concatenate(" under the ", name_of(batch_.recipe.kind), " recipe") : "",
         ", got ", size);
  }
  return static_cast<int>(size / copies);
}

Batch TensorReader::batch(const moefuse_tensor& counts, Extent experts) const {
  const Argument argument{"counts", counts};
  require_rank(argument, 1, "[E]");
  const DType dtype = require_type(argument, {DType::kInt32, DType::kInt64}, "int32 or int64");
  const bool on_host = counts.device == kCpuDevice;
  if (!on_host) require_device(argument);

  Batch batch = batch_;
  const void* data = read_data(argument, {experts}, size_of(dtype));
  batch.counts = {data, dtype, counts.strides[0], static_cast<int>(counts.shape[0]), on_host};
  if (on_host) check_host_counts(batch.counts, batch.rows);
  return batch;
}

Matrix TensorReader::matrix(const Argument& argument, Extent rows, Extent columns) const {
  if (!argument.present()) return {};
  require_device(argument);
  require_compute_type(argument);
  void* data = read_data(argument, {rows, columns}, kVectorBytes);
  if (data != nullptr && argument.tensor.strides[1] != 1) {
    fail(Fault::kValue, argument.name, ": expected contiguous rows, got strides ",
         bracketed(argument.tensor.strides, 2));
  }
  return {data, rows.size, columns.size, outer_stride(argument, 0, columns.size, kMaxRowStride)};
}

ExpertMatrices TensorReader::stack(const Argument& argument, Extent experts, Extent rows,
                                   Extent columns) const {
  if (!argument.present()) return {};
  require_device(argument);
  require_compute_type(argument);
  return read_expert_matrices(argument, experts, rows, columns);
}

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
  const bool has_byte_scales = size_of(type_of(weight.scales).dtype) == 1;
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

WeightGradient TensorReader::weight_gradient(const Argument& argument, Extent experts, Extent rows,
                                             Extent columns, bool any_float) const {
  if (!argument.present()) return {};
  require_device(argument);
  if (!any_float) require_compute_type(argument);
  const DType dtype = require_type(argument, {DType::kFloat32, DType::kBFloat16, DType::kFloat16},
                                   "float32, bfloat16 or float16");
  const ExpertMatrices matrices = read_expert_matrices(argument, experts, rows, columns);
  if (matrices.table != nullptr) require_distinct_addresses(argument, matrices);
  return {matrices, dtype};
}

RowScalars TensorReader::row_scalars(const Argument& argument) const {
  if (!argument.present()) return {};
  require_device(argument);
  const DType dtype =
      require_type(argument, {DType::kBFloat16, DType::kFloat16, DType::kFloat32, DType::kFloat64},
                   "a floating type");
  return {read_data(argument, {rows()}, size_of(dtype)), dtype, argument.tensor.strides[0]};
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

const std::uint64_t* TensorReader::random_key(const moefuse_tensor& key) const {
  const Argument argument{"random_key", key};
  if (!argument.present()) return nullptr;
  return static_cast<const std::uint64_t*>(array(argument, DType::kInt64, 1));
}

void* TensorReader::array(const Argument& argument, DType dtype, std::int64_t size) const {
  const moefuse_tensor& tensor = argument.tensor;
  require_rank(argument, 1, "[values]");
  require_device(argument);
  require_type(argument, {dtype}, name_of(dtype));
  if (tensor.shape[0] != size || (size > 1 && tensor.strides[0] != 1)) {
    fail(Fault::kValue, argument.name, ": expected ", size, " contiguous values, got ",
         tensor.shape[0], " with stride ", tensor.strides[0]);
  }
  const std::size_t alignment = size_of(dtype) == 1 ? kVectorBytes : size_of(dtype);
  return size == 0 ? nullptr : require_aligned(argument, tensor.data, alignment);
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

void TensorReader::require_device(const Argument& argument) const {
  if (argument.tensor.device != batch_.device) {
    fail(Fault::kValue, argument.name, ": expected device ", device_name(batch_.device),
         ", as x, got ", device_name(argument.tensor.device));
  }
}

void TensorReader::require_compute_type(const Argument& argument) const {
  const NamedType& type = type_of(argument);
  if (type.dtype != batch_.dtype) {
    fail(Fault::kType, argument.name, ": expected ", name_of(batch_.dtype), ", as x, got ",
         type.name);
  }
}

}  // namespace moefuse::api

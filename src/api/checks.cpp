#include "api/checks.hpp"

#include <algorithm>
#include <array>
#include <format>
#include <functional>
#include <ranges>
#include <span>
#include <utility>

#include "core/error.hpp"

namespace moefuse::api {
namespace {

static_assert(kCpuDevice == MOEFUSE_CPU);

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

// As "[a, b]", without the quotes that names would get.
std::string listed(const auto& items, auto project) {
  const auto text = [&](const auto& item) { return concatenate(std::invoke(project, item)); };
  return std::format("{::}", items | std::views::transform(text));
}

std::string shape_of(const moefuse_tensor& tensor) {
  if (tensor.rank < 0 || tensor.rank > MOEFUSE_MAX_RANK) {
    return concatenate(tensor.rank, " dimensions");
  }
  return bracketed(tensor.shape, tensor.rank);
}

}  // namespace

const char* name_of(DType dtype) {
  return std::ranges::find(kTypes, dtype, &NamedType::dtype)->name;
}

std::string device_name(int device) {
  return device == kCpuDevice ? "cpu" : concatenate("cuda:", device);
}

const char* name_of(Recipe::Kind kind) {
  return std::array{"no", "FP8 block", "MXFP8", "NVFP4"}[kind];
}

DType type_of(const Argument& argument) {
  for (const NamedType& type : kTypes) {
    if (type.code == argument.tensor.dtype) return type.dtype;
  }
  fail(Fault::kType, argument.name, ": expected a moefuse_dtype, got ", argument.tensor.dtype);
}

std::string bracketed(const std::int64_t* values, std::int64_t count) {
  return std::format("{}", std::span(values, count));
}

void require_shape(const Argument& argument, std::initializer_list<Extent> extents) {
  const moefuse_tensor& tensor = argument.tensor;
  const auto matches = [](Extent extent, std::int64_t size) { return extent.size == size; };
  if (tensor.rank != static_cast<std::int64_t>(extents.size()) ||
      !std::equal(extents.begin(), extents.end(), tensor.shape, matches)) {
    fail(Fault::kValue, argument.name, ": expected shape ", listed(extents, &Extent::name), " = ",
         listed(extents, &Extent::size), ", got ", shape_of(tensor));
  }
}

void* require_aligned(const Argument& argument, void* data, std::size_t alignment) {
  if (data == nullptr || reinterpret_cast<std::uintptr_t>(data) % alignment != 0) {
    fail(Fault::kValue, argument.name, ": expected data aligned to ", alignment,
         " bytes, got address ", data);
  }
  return data;
}

void* read_data(const Argument& argument, std::initializer_list<Extent> extents,
                std::size_t alignment) {
  require_shape(argument, extents);
  if (argument.tensor.experts != nullptr) {
    fail(Fault::kValue, argument.name, ": expected null experts, as it is no weight, got an array");
  }
  if (argument.tensor.shape[0] == 0) return nullptr;  // only R can be 0, and it comes first
  return require_aligned(argument, argument.tensor.data, alignment);
}

std::int64_t outer_stride(const Argument& argument, int dimension, std::int64_t least,
                          std::int64_t most) {
  const moefuse_tensor& tensor = argument.tensor;
  if (tensor.shape[dimension] <= 1) return least;
  const std::int64_t stride = tensor.strides[dimension];
  const int step = size_of(type_of(argument)) == 1 ? kVectorBytes : kVectorElements;
  if (stride < least || stride > most || stride % step != 0) {
    fail(Fault::kValue, argument.name, ": expected stride ", dimension, " to be a multiple of ",
         step, " from ", least, " to ", most, ", got strides ",
         bracketed(tensor.strides, tensor.rank));
  }
  return stride;
}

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

DType require_type(const Argument& argument, std::initializer_list<DType> allowed,
                   const char* expected) {
  const DType type = type_of(argument);
  if (!std::ranges::contains(allowed, type)) {
    fail(Fault::kType, argument.name, ": expected ", expected, ", got ", name_of(type));
  }
  return type;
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
  if (size_of(type_of(input)) == 1) return;  // its gradient has the compute type
  require_type(gradient, {type_of(input)}, name_of(type_of(input)));
}

}  // namespace moefuse::api

// One tensor of the C interface, checked on its own. A failure names it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <string>

#include "core/views.hpp"
#include "moefuse/moefuse.h"

namespace moefuse::api {

// A tensor, and the name under which errors report it.
struct Argument {
  const char* name;
  const moefuse_tensor& tensor;

  [[nodiscard]] bool present() const { return tensor.dtype != MOEFUSE_ABSENT; }
};

// One dimension that a tensor must have, and what the docs call it.
struct Extent {
  const char* name;
  int size;
};

// A BLAS takes a stride as an int, and TMA as 40 bits of bytes.
constexpr std::int64_t kMaxRowStride = std::numeric_limits<int>::max();
constexpr std::int64_t kMaxExpertStride = (std::int64_t{1} << 39) - 1;

const char* name_of(DType dtype);
const char* name_of(Recipe::Kind kind);
std::string device_name(int device);
std::string bracketed(const std::int64_t* values, std::int64_t count);

DType type_of(const Argument& argument);
int read_device(const Argument& argument);

DType require_type(const Argument& argument, std::initializer_list<DType> allowed,
                   const char* expected);

// Refuses an absent tensor, or one of another rank than `layout` (such as "[R, H]") describes.
void require_rank(const Argument& argument, int rank, const char* layout);

void require_shape(const Argument& argument, std::initializer_list<Extent> extents);

void* require_aligned(const Argument& argument, void* data, std::size_t alignment);

// Refuses a gradient that is present without its input, or that differs from it in dtype.
void require_input_of(const Argument& gradient, const Argument& input);

// Checked against the limit.
int read_expert_count(const char* name, std::int64_t experts);
int read_expert_count(const Argument& weights);

// The data of a vector or matrix, or null if it is empty.
void* read_data(const Argument& argument, std::initializer_list<Extent> extents,
                std::size_t alignment);

// The stride of a dimension that steps over at least `least` elements. If the dimension has one
// entry or none, frameworks report any stride for it, and none is ever applied.
std::int64_t outer_stride(const Argument& argument, int dimension, std::int64_t least,
                          std::int64_t most);

ExpertMatrices read_expert_matrices(const Argument& argument, Extent experts, Extent rows,
                                    Extent columns);

}  // namespace moefuse::api

// How a routed layer's tokens become a batch's rows, and the rows tokens again.
//
// A token has top_k *slots*, each naming an expert or none. Slot k of token t is number
// t * top_k + k. The live rows are the slots that name one, by expert and then by number.
#pragma once

#include <cstdint>

#include "core/portability.hpp"
#include "core/views.hpp"
#include "numerics/row_scalars.hpp"

namespace moefuse {

// [tokens, top_k], of any strides: expert ids, probs, or the gradient of those.
struct SlotValues {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  std::int64_t token_stride = 0;
  std::int64_t stride = 0;

  MOEFUSE_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  // These two are for values that are present.

  [[nodiscard]] MOEFUSE_HOST_DEVICE RowScalars of_token(int token) const {
    return {
        static_cast<char*>(data) + token * token_stride * static_cast<std::int64_t>(size_of(dtype)),
        dtype, stride};
  }

  [[nodiscard]] MOEFUSE_HOST_DEVICE std::int64_t integer(int token, int k) const {
    const std::int64_t offset = token * token_stride + k * stride;
    return dtype == DType::kInt32 ? static_cast<const std::int32_t*>(data)[offset]
                                  : static_cast<const std::int64_t*>(data)[offset];
  }
};

struct Slots {
  int tokens = 0;
  int top_k = 1;
  SlotValues expert_ids;
  SlotValues probs;

  [[nodiscard]] MOEFUSE_HOST_DEVICE int count() const { return tokens * top_k; }
};

// The ids -1 and `experts` are valid, and skip their slot.
MOEFUSE_HOST_DEVICE constexpr bool is_valid_id(std::int64_t id, int experts) {
  return -1 <= id && id <= experts;
}

MOEFUSE_HOST_DEVICE constexpr bool names_expert(std::int64_t id, int experts) {
  return 0 <= id && id < experts;
}

constexpr int kSkippedSlot = -1;

// Slots, and what sorting them fills.
struct Routing {
  Slots slots;
  int* row_of_slot = nullptr;    // or kSkippedSlot
  int* token_of_row = nullptr;   // these two for the live rows only
  float* prob_of_row = nullptr;  // null without probs

  MOEFUSE_HOST_DEVICE void place(int slot, int token, int k, int row) const {
    row_of_slot[slot] = row;
    if (row == kSkippedSlot) return;
    token_of_row[row] = token;
    if (prob_of_row != nullptr) prob_of_row[row] = load_scale(slots.probs.of_token(token), k);
  }

  // One slot of Backend::unsort().
  MOEFUSE_HOST_DEVICE void unsort(int slot, const float* first, const float* second,
                                  const SlotValues& out) const {
    const int row = row_of_slot[slot];
    float value = 0.0F;
    if (row != kSkippedSlot) value = second != nullptr ? first[row] + second[row] : first[row];
    store_scalar(out.of_token(slot / slots.top_k), slot % slots.top_k, value);
  }
};

}  // namespace moefuse

// How a routed layer's tokens become a batch's rows, and the rows tokens again.
//
// A token has top_k *slots*, each naming an expert or none. Slot k of token t is number
// t * top_k + k. The live rows are the slots that name one, by expert and then by number.
#pragma once

#include <cstdint>

#include "core/integers.hpp"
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

// The ids -1 and `experts` are valid, and skip their slot.
MOEFUSE_HOST_DEVICE constexpr bool is_valid_id(std::int64_t id, int experts) {
  return -1 <= id && id <= experts;
}

MOEFUSE_HOST_DEVICE constexpr bool names_expert(std::int64_t id, int experts) {
  return 0 <= id && id < experts;
}

constexpr int kSkippedSlot = -1;

struct Slots {
  int tokens = 0;
  int top_k = 1;
  int experts = 0;
  SlotValues expert_ids;
  SlotValues probs;
  int experts_per_rank = 0;  // only in an exchange

  [[nodiscard]] MOEFUSE_HOST_DEVICE int count() const { return tokens * top_k; }

  // Which of a token's slots is the first to name an expert of a rank. One of them must.
  [[nodiscard]] MOEFUSE_HOST_DEVICE int leading_slot(int token, int rank) const {
    const int first_expert = rank * experts_per_rank;
    for (int k = 0;; ++k) {
      const std::int64_t id = expert_ids.integer(token, k);
      if (first_expert <= id && id < first_expert + experts_per_rank) return k;
    }
  }

  // What a slot with this id is sorted by, or kSkippedSlot: its expert. In an exchange it is that
  // expert's rank, and only leading slots are sorted.
  [[nodiscard]] MOEFUSE_HOST_DEVICE int key(int token, int k, std::int64_t id) const {
    if (!names_expert(id, experts)) return kSkippedSlot;
    if (experts_per_rank == 0) return static_cast<int>(id);
    const int rank = static_cast<int>(id) / experts_per_rank;
    return leading_slot(token, rank) == k ? rank : kSkippedSlot;
  }
};

// Slots, and what sorting them fills.
struct Routing {
  Slots slots;
  int rows = 0;                  // that there is room for; later slots are skipped
  int* row_of_slot = nullptr;    // or kSkippedSlot
  int* token_of_row = nullptr;   // these two for the live rows only
  float* prob_of_row = nullptr;  // null without probs

  // How many of the `count` rows from `first` on there is room for.
  [[nodiscard]] MOEFUSE_HOST_DEVICE int fitting(int first, int count) const {
    return smaller(first + count, rows) - smaller(first, rows);
  }

  MOEFUSE_HOST_DEVICE void place(int slot, int token, int k, int row) const {
    if (row >= rows) row = kSkippedSlot;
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

// How tokens reach experts that are spread over ranks.
//
// A token goes to each rank that it needs as one *parcel*, whatever number of that rank's experts
// it names. The first of its slots to name one *leads* the others. So parcels are the rows that a
// routed layer would make of the leading slots if ranks were experts, and the same steps serve.
#pragma once

#include <cstdint>

#include "core/portability.hpp"
#include "layers/routing.hpp"
#include "numerics/row_scalars.hpp"

namespace moefuse {

// Where each slot went. Both are kSkippedSlot for one that stays behind.
struct Routes {
  int* parcel = nullptr;       // for leading slots only
  int* parcel_slot = nullptr;  // parcel * top_k + k
};

// A slot as its receiver sees it. With all bits set it is skipped.
struct ParcelSlot {
  std::int32_t expert;  // numbered within the rank
  float prob;
};

// What is counted for each rank.
enum Load { kParcelsWanted, kSlotsSent, kSlotsDropped, kLoads };
constexpr int kNoLoad = -1;

// The indices of the loads that one slot adds to.
struct SlotLoads {
  int of_parcel = kNoLoad;
  int of_slot = kNoLoad;
};

struct ExchangePlan {
  Routing sorted;  // the leading slots, by rank
  int ranks = 0;
  int capacity = 0;  // parcels for each rank, or 0 if they lie without gaps
  Routes routes;
  ParcelSlot* parcel_slots = nullptr;  // [parcels, top_k], all skipped at first
  int* loads = nullptr;                // [kLoads, ranks], zero at first

  // One slot of Backend::address(). first_row(rank) is where a rank's sorted rows begin.
  template <class FirstRow>
  [[nodiscard]] MOEFUSE_HOST_DEVICE SlotLoads address(int slot, FirstRow first_row) const {
    const Slots& slots = sorted.slots;
    const int token = slot / slots.top_k;
    const int k = slot % slots.top_k;
    routes.parcel[slot] = routes.parcel_slot[slot] = kSkippedSlot;
    const std::int64_t id = slots.expert_ids.integer(token, k);
    if (!names_expert(id, slots.experts)) return {};

    const int rank = static_cast<int>(id) / slots.experts_per_rank;
    const int leader = slots.leading_slot(token, rank);
    const int of_parcel = k == leader ? kParcelsWanted * ranks + rank : kNoLoad;
    int parcel = sorted.row_of_slot[token * slots.top_k + leader];
    if (capacity > 0) {
      const int place = parcel - first_row(rank);
      if (place >= capacity) return {of_parcel, kSlotsDropped * ranks + rank};
      parcel = rank * capacity + place;
    }

    const int parcel_slot = parcel * slots.top_k + k;
    if (k == leader) routes.parcel[slot] = parcel;
    routes.parcel_slot[slot] = parcel_slot;
    parcel_slots[parcel_slot] = {static_cast<int>(id) % slots.experts_per_rank,
                                 slots.probs ? load_scale(slots.probs.of_token(token), k) : 1.0F};
    return {of_parcel, kSlotsSent * ranks + rank};
  }
};

}  // namespace moefuse

#include "cpu/swizzle.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/error.hpp"

namespace moefuse::cpu {
namespace {

template <class Body>
void for_each_piece(std::int64_t atoms, Body body) {
  for (std::int64_t atom = 0; atom < atoms; ++atom) {
    for (int piece = 0; piece < ScaleAtom::kPieces; ++piece) body(atom, piece);
  }
}

void write_swizzled(const MicroscaledMatrix& source, ScaleAtom* target) {
  for_each_piece(source.atoms(), [&](std::int64_t atom, int piece) {
    target[atom].pieces[piece] = source.swizzled_piece(atom, piece);
  });
}

}  // namespace

void swizzle(const Call& call, const MicroscaledTensor& source, ScaleAtom* target,
             std::int64_t bytes) {
  call.in_parallel(call.experts.size(), [&](std::size_t expert, int /*thread*/) {
    const RowTotals& earlier = call.before[expert];
    write_swizzled(source.group_after(earlier, call.experts[expert].size),
                   target + source.scale_bytes(earlier) / ScaleAtom::kBytes);
  });
  std::fill(target + source.scale_bytes(call.before.back()) / ScaleAtom::kBytes,
            target + bytes / ScaleAtom::kBytes, ScaleAtom{});
}

void pack(const Call& call, const WeightPacking& job) {
  call.in_parallel(job.source.scales.experts, [&](std::size_t expert, int /*thread*/) {
    const MicroscaledMatrix source = job.source.matrix_of_stack(static_cast<int>(expert));
    void* scales = source.scales;
    if (job.buffer != nullptr) {
      scales = job.buffer + expert * source.atoms();
      write_swizzled(source, static_cast<ScaleAtom*>(scales));
    }
    if (job.value_table == nullptr) return;
    job.value_table[expert] = source.values;
    job.scale_table[expert] = scales;
  });
}

void broadcast(const Call& call, const std::vector<ScaleBroadcast>& jobs) {
  for (const ScaleBroadcast& job : jobs) {
    for_each_piece(job.atoms(), [&](std::int64_t atom, int piece) {
      static_cast<void>(job.piece_of(atom, piece, [](float scale) {
        fail(Fault::kValue, "scales: expected powers of two, got ", scale);
      }));
    });
  }
  call.in_parallel(jobs.size(), [&](std::size_t index, int /*thread*/) {
    const ScaleBroadcast& job = jobs[index];
    for_each_piece(job.atoms(), [&](std::int64_t atom, int piece) {
      job.target[atom].pieces[piece] = job.piece_of(atom, piece, [](float /*scale*/) {});
    });
  });
}

void broadcast(const Call& call, const GroupedBroadcast& job, std::int64_t bytes) {
  std::vector<ScaleBroadcast> groups;
  groups.reserve(call.experts.size());
  for (std::size_t expert = 0; expert < call.experts.size(); ++expert) {
    groups.push_back(job.group_after(call.before[expert], call.experts[expert].size));
  }
  broadcast(call, groups);
  std::fill(job.target + job.atoms(call.before.back()), job.target + bytes / ScaleAtom::kBytes,
            ScaleAtom{});
}

}  // namespace moefuse::cpu

// Checks on a call's slots, which the host cannot read without waiting for the device.
//
// Every vector core makes them before it writes anything, in one pass over the indices.
#pragma once

#include "core.h"

namespace pk::ascend {

// The slots in a table of indices. Traps on one that is outside the pool, or is there twice.
class WrittenSlots {
 public:
  static constexpr int64_t kNobody = -1;

  AICORE WrittenSlots(const pk_tensor& table, int64_t columns, int64_t slots, int64_t pad_slot_id)
      : table_(table), columns_(columns) {
    if (table.dtype == PK_ABSENT) return;
    for (int64_t word = 0; word < least(divide_up(slots, 64), kWords); ++word) seen_[word] = 0;
    for (int64_t n = 0; n < table.shape[0]; ++n) {
      for (int64_t column = 0; column < columns; ++column) {
        const int64_t slot = index_at(table, n, column);
        if (slot == kPadding || slot == pad_slot_id) continue;
        trap_unless(slot >= 0 && slot < slots);
        trap_unless(!may_hold(slot) || first_entry(slot) == n * columns + column);
        seen_[slot / 64 % kWords] |= bit_of(slot);
      }
    }
  }

  // The sequence that has tokens and writes this slot of the pool, or kNobody.
  AICORE int64_t writer(int64_t slot, const pk_tensor& cu_seqlens, int64_t tokens) const {
    int64_t n = slot;
    if (table_.dtype != PK_ABSENT) n = may_hold(slot) ? first_entry(slot) : kNobody;
    return n != kNobody && sequence_span(cu_seqlens, n, tokens).length > 0 ? n : kNobody;
  }

 private:
  // One bit for each slot. In a larger pool slots share a bit, and the table is searched.
  static constexpr int64_t kWords = 512;

  AICORE static uint64_t bit_of(int64_t slot) { return uint64_t{1} << slot % 64; }
  AICORE bool may_hold(int64_t slot) const { return seen_[slot / 64 % kWords] & bit_of(slot); }

  AICORE int64_t first_entry(int64_t slot) const {
    for (int64_t n = 0; n < table_.shape[0]; ++n) {
      for (int64_t column = 0; column < columns_; ++column) {
        if (index_at(table_, n, column) == slot) return n * columns_ + column;
      }
    }
    return kNobody;
  }

  const pk_tensor& table_;
  const int64_t columns_;
  uint64_t seen_[kWords];
};

// Cores run in any order, so no sequence may resume from a slot that another writes.
// `tokens` is any of the call's [B, T, ...] tensors.
template <class Args>
AICORE inline void check_slots(const Args& a, const pk_tensor& pool, const pk_tensor& own_slots,
                               const pk_tensor& tokens, int64_t columns = 1) {
  const int64_t slots = pool.shape[0];
  const WrittenSlots written(own_slots, columns, slots, a.pad_slot_id);
  if (a.read_indices.dtype == PK_ABSENT) return;
  for (int64_t n = 0; n < a.read_indices.shape[0]; ++n) {
    const int64_t own = pool_slot(own_slots, n, 0, slots, a.pad_slot_id);
    const int64_t slot = index_at(a.read_indices, n);
    const bool reads = own != kPadding && resumes(a.has_initial_state, a.all_have_state, n) &&
                       sequence_span(a.cu_seqlens, n, tokens.shape[1]).length > 0;
    if (!reads || slot == own || slot == kPadding || slot == a.pad_slot_id) continue;
    trap_unless(slot >= 0 && slot < slots);
    trap_unless(written.writer(slot, a.cu_seqlens, tokens.shape[1]) == WrittenSlots::kNobody);
  }
}

}  // namespace pk::ascend

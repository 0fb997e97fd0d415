// Checks on the values in index tensors, which only the CPU can read without waiting.
#pragma once

#include <vector>

#include "../entry.h"
#include "../sequences.h"

namespace pk {

inline void require_within(const char* name, int64_t row, int64_t value, int64_t least,
                           int64_t most) {
  if (value >= least && value <= most) return;
  using std::to_string;
  throw Error{PK_INVALID_ARGUMENT,
              name + ("[" + to_string(row) + "] holds " + to_string(value) + ", expected " +
                      to_string(least) + " to " + to_string(most))};
}

inline void require_bounds(const pk_tensor& cu_seqlens, int64_t tokens) {
  if (!present(cu_seqlens)) return;
  require(index_at(cu_seqlens, 0) == 0, "cu_seqlens must start at 0");
  for (int64_t n = 1; n < cu_seqlens.shape[0]; ++n) {
    require_within("cu_seqlens", n, index_at(cu_seqlens, n), index_at(cu_seqlens, n - 1), tokens);
  }
}

inline void require_ranges(const char* name, const pk_tensor& ranges, int64_t rows) {
  if (!present(ranges)) return;
  for (int64_t t = 0; t < ranges.shape[0]; ++t) {
    require_within(name, t, index_at(ranges, t, 0), 0, rows);
    require_within(name, t, index_at(ranges, t, 1), index_at(ranges, t, 0), rows);
  }
}

inline void require_slots(const char* name, const pk_tensor& table, int64_t columns, int64_t slots,
                          int64_t pad_slot_id) {
  if (!present(table)) return;
  std::vector<int64_t> live;
  for (int64_t n = 0; n < table.shape[0]; ++n) {
    for (int64_t column = 0; column < columns; ++column) {
      const int64_t slot = index_at(table, n, column);
      if (slot == kPadding || slot == pad_slot_id) continue;
      require_within(name, n, slot, 0, slots - 1);
      live.push_back(slot);
    }
  }
  std::sort(live.begin(), live.end());
  if (const auto twice = std::adjacent_find(live.begin(), live.end()); twice != live.end()) {
    throw Error{PK_INVALID_ARGUMENT, name + (" holds slot " + std::to_string(*twice) + " twice")};
  }
}

// Sequence n verifies `length` tokens, and the pool has room to roll back `room`.
inline void require_drafts(const pk_tensor& accepted, int64_t n, int64_t length, int64_t room) {
  require(length <= room, "a sequence verifies more tokens than the pool has room for");
  if (length > 0 && present(accepted)) {
    require_within("num_accepted_tokens", n, index_at(accepted, n), 1, room);
  }
}

}  // namespace pk

// Cutting a call into tasks.
//
// A row is one query head of one token. A task is a run of the rows that share a sequence and a KV
// head, so all of them use each key that it stages. Keys have positions: those of the prefix, and
// then the sequence's own.
#pragma once

#include "../../runtime/cpu/simd/rows.h"
#include "../../runtime/sequences.h"
#include "../fields.h"

namespace pk::PK_ISA {

using Attention = pk_causal_attention_args;

// validate.h refuses larger heads, and positions that reach this.
constexpr int kMaxHeadSize = 256;
constexpr int32_t kPastAllKeys = INT32_MAX;
// An odd number of cache lines, so that the rows of a tile fall in different cache sets.
constexpr int kPitch = kMaxHeadSize + 16;
constexpr int kPanel = kTileVectors * kLanes;
// A sequence with no more rows than this would leave most of a panel's lanes idle.
constexpr int kFewRows = kPanel / 2;
// Such a sequence's keys are cut into parts, so that a decode step can use many threads.
constexpr int64_t kLeastPartKeys = 1024, kMostParts = 32;

PK_INLINE bool has(const pk_tensor& tensor) { return tensor.dtype != PK_ABSENT; }
PK_INLINE int64_t group_size(const Attention& a) { return a.q.shape[2] / a.k.shape[2]; }
PK_INLINE int64_t prefix_keys(const Attention& a) {
  return has(a.prefix_k) ? a.prefix_k.shape[0] : 0;
}

// The most keys that a sequence can have of its own.
PK_INLINE int64_t key_room(const Attention& a) {
  if (!has(a.page_table)) return a.k.shape[1];
  return a.k.shape[0] ? a.page_table.shape[1] * a.k.shape[1] : 0;
}

// Each query with keys of its own choice counts as a sequence.
PK_INLINE int64_t sequences_in(const Attention& a) {
  const auto [batch, queries, heads, size] = a.q.shape;
  if (!queries || !heads) return 0;
  return has(a.indices) ? batch * queries : sequence_count(a.cu_seqlens_q, batch);
}

// About how many threads the call's multiplications are worth.
PK_INLINE int64_t workers_for(const Attention& a) {
  const auto [batch, queries, heads, size] = a.q.shape;
  const double keys = has(a.indices) ? a.indices.shape[2] : prefix_keys(a) + key_room(a);
  return min(keys * batch * queries * heads * size / (1 << 16), 1e6);
}

// Positions from `first` to `last`, both included.
struct Reach {
  int32_t first;
  int32_t last;
};

struct Task {
  const Attention& a;
  int64_t sequence = -1;
  Span queries = {}, keys = {};
  int64_t kv_head = 0, sequence_rows = 0, first_row = 0, rows = 0;
  bool is_first_of_head = false;
  // If there are several parts, the results of each go to its own slot.
  int64_t part = 0, parts = 1, slot = 0;

  int64_t token(int64_t row) const { return (first_row + row) / group_size(a); }

  // In a tensor that starts with [B, T, H].
  Row row_in(const pk_tensor& tensor, int64_t row) const {
    const int64_t head = kv_head * group_size(a) + (first_row + row) % group_size(a);
    return row_of(tensor, 3, queries.batch, queries.first + token(row), head);
  }

  float& lse(int64_t row) const { return *reinterpret_cast<float*>(row_in(a.lse, row).data); }

  // A row past the last has the last one's.
  Reach reach(int64_t row) const {
    if (has(a.indices)) return {0, kPastAllKeys - 1};
    const int64_t own = prefix_keys(a) + keys.length - queries.length + token(min(row, rows - 1));
    const int64_t last = max<int64_t>(own, -1);
    return {int32_t(a.window ? max<int64_t>(last - a.window + 1, 0) : 0), int32_t(last)};
  }
};

// Within a sequence the longest tasks come first, and the KV heads take turns.
class Tasks {
 public:
  // `slots` is the room for parts. Without any, no sequence's keys are cut.
  Tasks(const Attention& a, int64_t most_rows, int64_t slots)
      : task_{a}, most_rows_(most_rows), slots_(slots) {}

  // Null past the last. Numbers must not fall from one call to the next.
  const Task* at(int64_t number) {
    const int64_t heads = task_.a.k.shape[2];
    while (number >= first_ + pieces_ * heads) {
      if (task_.sequence + 1 >= sequences_in(task_.a)) return nullptr;
      first_ += pieces_ * heads;
      first_slot_ += task_.parts > 1 ? task_.parts * heads : 0;
      start_next_sequence();
    }
    const int64_t piece = (number - first_) / heads;
    task_.kv_head = (number - first_) % heads;
    task_.is_first_of_head = piece == 0;
    task_.part = piece % task_.parts;
    task_.slot = first_slot_ + task_.kv_head * task_.parts + task_.part;
    task_.first_row = (pieces_ - 1 - piece) / task_.parts * most_rows_;
    task_.rows = min(most_rows_, task_.sequence_rows - task_.first_row);
    return &task_;
  }

  // Enough for any values in the index tensors that pass the checks.
  static int64_t slots_for(const Attention& a) {
    const int64_t sequences = sequences_in(a), longest = prefix_keys(a) + key_room(a);
    if (has(a.indices) || parts_of(longest) == 1) return 0;
    const bool shares_row = has(a.cu_seqlens_k) && !has(a.page_table);
    const int64_t keys =
        shares_row ? sequences * prefix_keys(a) + key_room(a) : sequences * longest;
    return min(sequences * kMostParts, keys / kLeastPartKeys) * a.k.shape[2];
  }

 private:
  static int64_t parts_of(int64_t keys) {
    return clamp_index(keys / kLeastPartKeys, 1, kMostParts);
  }

  void start_next_sequence() {
    const Attention& a = task_.a;
    const int64_t n = ++task_.sequence, tokens = a.q.shape[1];
    if (has(a.indices)) {
      task_.queries = {n / tokens, n % tokens, 1};
      task_.keys = {n / tokens, 0, key_room(a)};
    } else {
      task_.queries = sequence_span(a.cu_seqlens_q, n, tokens);
      task_.keys = sequence_span(a.cu_seqlens_k, n, has(a.page_table) ? INT64_MAX : key_room(a));
      task_.keys.length = min(task_.keys.length, key_room(a));
    }
    const int64_t rows = task_.sequence_rows = task_.queries.length * group_size(a);
    const int64_t seen = prefix_keys(a) + task_.keys.length;
    const int64_t parts = parts_of(a.window ? min(a.window, seen) : seen);
    const bool is_cut = rows && rows <= kFewRows && first_slot_ + parts * a.k.shape[2] <= slots_;
    task_.parts = is_cut ? parts : 1;
    pieces_ = ceil_div(rows, most_rows_) * task_.parts;
  }

  Task task_;
  const int64_t most_rows_, slots_;
  // Of the present sequence: its first task and slot, and its tasks for each KV head.
  int64_t first_ = 0, first_slot_ = 0, pieces_ = 0;
};

// Calls body(token, head) on the rows after the last sequence.
template <class Body>
PK_INLINE void for_unused_rows(const Attention& a, Body body) {
  const Span unused = unused_span(a.cu_seqlens_q, a.q.shape[1]);
  for (int64_t t = unused.first; t < unused.first + unused.length; ++t) {
    for (int64_t head = 0; head < a.q.shape[2]; ++head) body(t, head);
  }
}

}  // namespace pk::PK_ISA

// Reading index arguments inside a kernel. Whatever they hold, the results are in bounds.
#pragma once

#include "abi.h"

#ifndef PK_INDEX_FUNCTION
#define PK_INDEX_FUNCTION static inline
#endif
// Ascend's compiler needs the address space named.
#ifndef PK_INDEX_DATA
#define PK_INDEX_DATA(Type, pointer) static_cast<const Type*>(pointer)
#endif

namespace pk {

PK_INDEX_FUNCTION int64_t clamp_index(int64_t value, int64_t least, int64_t most) {
  return value < least ? least : value > most ? most : value;
}

PK_INDEX_FUNCTION int64_t index_at(const pk_tensor& indices, int64_t row, int64_t column = 0) {
  const int64_t at = row * indices.stride[0] + column * indices.stride[1];
  if (indices.dtype == PK_INT32) return PK_INDEX_DATA(int32_t, indices.data)[at];
  if (indices.dtype == PK_INT64) return PK_INDEX_DATA(int64_t, indices.data)[at];
  return PK_INDEX_DATA(uint8_t, indices.data)[at];
}

// Where a sequence lies in a [B, T, ...] tensor.
struct Span {
  int64_t batch;
  int64_t first;
  int64_t length;
};

PK_INDEX_FUNCTION int64_t sequence_count(const pk_tensor& cu_seqlens, int64_t batch) {
  return cu_seqlens.dtype == PK_ABSENT ? batch : cu_seqlens.shape[0] - 1;
}

PK_INDEX_FUNCTION Span sequence_span(const pk_tensor& cu_seqlens, int64_t n, int64_t tokens) {
  if (cu_seqlens.dtype == PK_ABSENT) return {n, 0, tokens};
  const int64_t first = clamp_index(index_at(cu_seqlens, n), 0, tokens);
  return {0, first, clamp_index(index_at(cu_seqlens, n + 1), first, tokens) - first};
}

// The rows after the last sequence, whose outputs are zero.
PK_INDEX_FUNCTION Span unused_span(const pk_tensor& cu_seqlens, int64_t tokens) {
  if (cu_seqlens.dtype == PK_ABSENT) return {0, tokens, 0};
  const int64_t first = clamp_index(index_at(cu_seqlens, cu_seqlens.shape[0] - 1), 0, tokens);
  return {0, first, tokens - first};
}

// Row t of a [T, 2] table of ranges, held within `rows`.
PK_INDEX_FUNCTION Span range_at(const pk_tensor& ranges, int64_t t, int64_t rows) {
  const int64_t first = clamp_index(index_at(ranges, t, 0), 0, rows);
  return {0, first, clamp_index(index_at(ranges, t, 1), first, rows) - first};
}

constexpr int64_t kPadding = -1;

// Sequence n's slot in a pool, or kPadding.
PK_INDEX_FUNCTION int64_t pool_slot(const pk_tensor& indices, int64_t n, int64_t column,
                                    int64_t slots, int64_t pad_slot_id) {
  if (indices.dtype == PK_ABSENT) return n;
  const int64_t slot = index_at(indices, n, column);
  return slot < 0 || slot >= slots || slot == pad_slot_id ? kPadding : slot;
}

PK_INDEX_FUNCTION bool resumes(const pk_tensor& has_initial_state, int64_t all, int64_t n) {
  return (has_initial_state.dtype == PK_ABSENT ? all : index_at(has_initial_state, n)) != 0;
}

// The slot that sequence n resumes from, given its own. kPadding means that it starts from zeros.
template <class Args>
PK_INDEX_FUNCTION int64_t read_slot(const Args& a, int64_t n, int64_t own, int64_t slots) {
  if (!resumes(a.has_initial_state, a.all_have_state, n)) return kPadding;
  if (a.read_indices.dtype == PK_ABSENT) return own;
  return pool_slot(a.read_indices, n, 0, slots, a.pad_slot_id);
}

// num_accepted_tokens[n] - 1, held within [0, most].
PK_INDEX_FUNCTION int64_t rollback_column(const pk_tensor& accepted, int64_t n, int64_t most) {
  return accepted.dtype == PK_ABSENT ? 0 : clamp_index(index_at(accepted, n), 1, most + 1) - 1;
}

}  // namespace pk

// Host-side plumbing for every backend's entry points: errors, versioned structs, tensor checks.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <exception>
#include <initializer_list>
#include <string>

#include "abi.h"

namespace pk {

struct Error {
  pk_status status;
  std::string message;
};

inline void require(bool holds, const char* message) {
  if (!holds) throw Error{PK_INVALID_ARGUMENT, message};
}

inline std::string& last_error() {
  thread_local std::string message;
  return message;
}

// Runs an entry point's body. No exception crosses the C ABI.
template <class Body>
int32_t guarded(Body body) noexcept {
  try {
    body();
    return PK_OK;
  } catch (const Error& error) {
    last_error() = error.message;
    return error.status;
  } catch (const std::exception& error) {
    last_error() = error.what();
    return PK_RUNTIME_ERROR;
  }
}

// Copies a caller's struct, which may be from an older or a newer header than ours.
template <class Struct>
Struct read_struct(const Struct* given) {
  require(given && given->size > 0 && given->size % 8 == 0,
          "a struct is null, or its size field is not set to its sizeof");
  const char* bytes = reinterpret_cast<const char*>(given);
  const int64_t known = std::min<int64_t>(given->size, sizeof(Struct));
  if (std::any_of(bytes + known, bytes + given->size, [](char byte) { return byte != 0; })) {
    throw Error{PK_UNSUPPORTED, "the call sets a field that this library predates; upgrade it"};
  }
  Struct copy{};
  std::memcpy(&copy, given, known);
  return copy;
}

// Whether the caller's struct ended before this field of the copy that read_struct made.
template <class Struct>
bool predates(const Struct& copy, const int64_t& field) {
  return reinterpret_cast<const char*>(&field) - reinterpret_cast<const char*>(&copy) >= copy.size;
}

// Whether bad index values are an error. A caller from before ABI 4 never asked for that.
inline bool checks_indices(const pk_context& context) {
  return !context.trusts_indices && !predates(context, context.trusts_indices);
}

// These two give a field that was left zero its default, so that kernels can take it as it is. A
// caller who means zero sets the field's flag, or has a struct from before the flag.
template <class Args>
void default_pad_slot_id(Args& a) {
  if (a.pad_slot_id == 0 && !a.pad_slot_id_is_set && !predates(a, a.pad_slot_id_is_set)) {
    a.pad_slot_id = -1;
  }
}

template <class Args>
void default_scale(Args& a, int64_t head_size) {
  if (a.scale == 0 && !a.scale_is_set && !predates(a, a.scale_is_set)) {
    a.scale = 1 / std::sqrt(static_cast<double>(head_size));
  }
}

inline void require_workspace(const pk_context& context, int64_t bytes) {
  require(bytes == 0 || (context.workspace && context.workspace_bytes >= bytes &&
                         reinterpret_cast<uintptr_t>(context.workspace) % 64 == 0),
          "the workspace is missing, too small or not aligned to 64 bytes");
}

inline bool present(const pk_tensor& tensor) { return tensor.dtype != PK_ABSENT; }

enum class Kind { kFloat, kIndex, kFlag, kBytes };

inline bool is_kind(int64_t dtype, Kind kind) {
  if (kind == Kind::kFloat) return dtype >= PK_FLOAT32 && dtype <= PK_FLOAT16;
  if (kind == Kind::kBytes) return dtype == PK_UINT8;
  return dtype == PK_INT32 || dtype == PK_INT64 || (kind == Kind::kFlag && dtype == PK_BOOL);
}

// The product of a tensor's first `rank` sizes, none of which is negative.
inline int64_t elements_of(const pk_tensor& tensor, int rank) {
  int64_t product = 1;
  for (int axis = 0; axis < rank; ++axis) {
    require(!__builtin_mul_overflow(product, tensor.shape[axis], &product),
            "a tensor's sizes must multiply to less than 2^63");
  }
  return product;
}

constexpr int64_t kAnySize = -1;

inline void require_tensor(const char* name, const pk_tensor& tensor, Kind kind,
                           std::initializer_list<int64_t> shape) {
  const auto fail = [&](const std::string& problem) {
    throw Error{PK_INVALID_ARGUMENT, name + problem};
  };
  if (!is_kind(tensor.dtype, kind)) fail(" cannot have dtype " + std::to_string(tensor.dtype));
  bool empty = false;
  int axis = 0;
  for (const int64_t expected : shape) {
    const int64_t size = tensor.shape[axis];
    if (size < 0 || (expected != kAnySize && size != expected)) {
      fail(" has size " + std::to_string(size) + " on axis " + std::to_string(axis) +
           ", expected " + (expected == kAnySize ? "0 or more" : std::to_string(expected)));
    }
    empty |= size == 0;
    ++axis;
  }
  elements_of(tensor, axis);
  if (!empty && !tensor.data) fail(" is null");
}

inline void require_optional(const char* name, const pk_tensor& tensor, Kind kind,
                             std::initializer_list<int64_t> shape) {
  if (present(tensor)) require_tensor(name, tensor, kind, shape);
}

// An optional tensor whose dtype was left zero would be taken as absent. Before ABI 4, that was a
// way to leave one out.
template <class... Tensors>
void require_dtypes(bool before_abi_4, const Tensors&... optional) {
  require(before_abi_4 || ((present(optional) || !optional.data) && ...),
          "an optional tensor has data but no dtype; to leave it out, zero both");
}

// A stride that was left zero would send all the results along its axis to one place.
inline void require_writable(const char* name, const pk_tensor& tensor, int rank) {
  if (!present(tensor) || elements_of(tensor, rank) == 0) return;
  for (int axis = 0; axis < rank; ++axis) {
    if (tensor.shape[axis] > 1 && tensor.stride[axis] == 0) {
      throw Error{PK_INVALID_ARGUMENT,
                  name + (" is written, but has stride 0 on axis " + std::to_string(axis))};
    }
  }
}

// Whether the last `dense` of a tensor's `rank` axes are laid out without gaps.
inline bool is_dense(const pk_tensor& tensor, int rank, int dense) {
  if (std::count(tensor.shape, tensor.shape + rank, 0)) return true;
  int64_t expected = 1;
  for (int axis = rank - 1; axis >= rank - dense; expected *= tensor.shape[axis--]) {
    if (tensor.shape[axis] > 1 && tensor.stride[axis] != expected) return false;
  }
  return true;
}

// Checks cu_seqlens against the batch size, and returns the number of sequences.
inline int64_t count_sequences(const pk_tensor& cu_seqlens, int64_t batch) {
  constexpr int64_t kMostSequences = 1 << 24;
  int64_t sequences = batch;
  require_optional("cu_seqlens", cu_seqlens, Kind::kIndex, {kAnySize});
  if (present(cu_seqlens)) {
    require(cu_seqlens.shape[0] >= 1 && batch == 1, "cu_seqlens needs an entry, and B = 1");
    sequences = cu_seqlens.shape[0] - 1;
  }
  require(sequences <= kMostSequences, "there must be at most 2^24 sequences");
  return sequences;
}

// A call that needs no workspace. Its arguments are checked before it is made.
template <class Args>
class PlainCall {
 public:
  using Run = void (*)(const Args&, const pk_context&);

  PlainCall(Run run, const Args& args, const pk_context* context)
      : run_(run), args_(args), context_(context) {}

  int64_t workspace_bytes() const { return 0; }
  void run() const { run_(args_, read_struct(context_)); }

 private:
  const Run run_;
  const Args args_;
  const pk_context* const context_;
};

}  // namespace pk

// Defines the entry points `name` and `name`_workspace, on any backend. The last argument is an
// expression in `args` and `context` that checks them, and gives an object with workspace_bytes()
// and run().
#define PK_ENTRY_POINTS(name, Args, ...)                                                  \
  int32_t name##_workspace(const Args* args, const pk_context* context, int64_t* bytes) { \
    return pk::guarded([&] {                                                              \
      pk::require(bytes, "bytes is null");                                                \
      *bytes = (__VA_ARGS__).workspace_bytes();                                           \
    });                                                                                   \
  }                                                                                       \
  int32_t name(const Args* args, const pk_context* context) {                             \
    return pk::guarded([&] { (__VA_ARGS__).run(); });                                     \
  }

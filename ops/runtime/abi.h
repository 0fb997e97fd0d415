/* The types that every operator and backend share. Plain C; docs/c-abi.md is the manual.
 *
 * The ABI only grows. A struct that starts with `size` may gain fields at its end, and a shorter
 * one keeps its meaning. Every field is eight bytes wide, so no struct has padding. */
#ifndef PREFILLKIT_RUNTIME_ABI_H_
#define PREFILLKIT_RUNTIME_ABI_H_

#include <stdint.h>

#ifdef __cplusplus
#define PK_API extern "C" __attribute__((visibility("default")))
#else
#define PK_API
#endif

/* Rises by one whenever a field or an entry point is added. */
#define PK_ABI_VERSION 4

enum pk_status {
  PK_OK = 0,
  PK_INVALID_ARGUMENT = 1, /* no backend accepts this call */
  PK_UNSUPPORTED = 2,      /* a valid call that this backend cannot serve */
  PK_RUNTIME_ERROR = 3     /* the device or its driver failed */
};

enum pk_dtype {
  PK_ABSENT = 0,
  PK_FLOAT32 = 1,
  PK_BFLOAT16 = 2,
  PK_FLOAT16 = 3,
  PK_INT32 = 4,
  PK_INT64 = 5,
  PK_BOOL = 6,
  PK_UINT8 = 7 /* the bytes of a packed format */
};

/* A strided view of device memory. Strides count elements. All zeros is an absent tensor. */
typedef struct pk_tensor {
  void* data;
  int64_t dtype;
  int64_t shape[4];
  int64_t stride[4];
} pk_tensor;

/* Calls `body` on disjoint ranges that cover [begin, end), and returns 0 once all have finished.
 * This is the signature of libtorch's torch_parallel_for. */
typedef void (*pk_range_body)(int64_t begin, int64_t end, void* closure);
typedef int32_t (*pk_parallel_for)(int64_t begin, int64_t end, int64_t grain, pk_range_body body,
                                   void* closure);

/* Where and how one call runs. */
typedef struct pk_context {
  int64_t size;
  void* workspace; /* device memory aligned to 64 bytes; its contents do not matter */
  int64_t workspace_bytes;
  void* stream;                 /* cudaStream_t or aclrtStream */
  int64_t device;               /* the accelerator's index */
  pk_parallel_for parallel_for; /* CPU: null runs on the calling thread */
  int64_t threads;              /* CPU: how many ranges parallel_for runs at once */
  const char* cpu_isa;          /* CPU: null takes PREFILLKIT_CPU_ISA, or else the best level */
  int64_t trusts_indices;       /* from ABI 4: non-zero skips the checks on index values */
} pk_context;

PK_API int64_t pk_abi_version(void);

/* "cpu", "cuda" or "ascend". */
PK_API const char* pk_backend_name(void);

/* Why this thread's last failed call failed. Valid until its next call. */
PK_API const char* pk_last_error(void);

#endif

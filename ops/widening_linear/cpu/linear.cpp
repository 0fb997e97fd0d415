// The staged matmul, on weights of any float dtype.
#include "../../runtime/cpu/staged_linear.h"
#include "../abi.h"

namespace pk::PK_ISA {
namespace {

struct FloatWeights {
  static constexpr int kBlock = 1;
  static constexpr int kLineValues = kCacheLine / 2;

  static void reorder(float*, int) {}
  PK_INLINE void widen(float* to, int64_t row, int64_t first, int count) const {
    read_row(to, row_of(weight, 1, row, first), count);
  }
  PK_INLINE const char* address(int64_t row, int64_t at) const {
    return row_of(weight, 1, row, at).data;
  }

  pk_tensor weight;
};

struct LinearJob : StagedLinear<FloatWeights> {
  LinearJob(const pk_widening_linear_args& a, Arena& arena)
      : StagedLinear(a.x, {a.weight}, a.bias, a.out, arena) {}
};

}  // namespace

extern const Kernel<pk_widening_linear_args> kWideningLinear =
    kernel_of<LinearJob, pk_widening_linear_args>(false);

}  // namespace pk::PK_ISA

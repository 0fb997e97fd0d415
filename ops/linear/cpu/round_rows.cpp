// Rotating and rounding rows to int8. Workers take even shares of them.
#include "../../runtime/cpu/simd/rounding.h"
#include "../../runtime/cpu/work.h"
#include "../abi.h"

namespace pk::PK_ISA {
namespace {

class RoundingJob {
 public:
  RoundingJob(const pk_round_rows_args& a, Arena& arena)
      : a_(a), spare_(arena.take(a.codes.shape[1])) {}

  // About 10 us of work for each.
  int64_t most_workers() const { return a_.x.shape[0] * a_.x.shape[1] >> 15; }

  void run(const Worker& worker) {
    const Range rows = share_of(a_.x.shape[0], worker);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      int8_t* const codes = static_cast<int8_t*>(a_.codes.data) + row * a_.codes.shape[1];
      static_cast<float*>(a_.scales.data)[row] =
          round_row(codes, 0, row_of(a_.x, 1, row), a_.x.shape[1], spare_).scale;
    }
  }

 private:
  const pk_round_rows_args& a_;
  float* const spare_;
};

}  // namespace

extern const Kernel<pk_round_rows_args> kRoundRows =
    kernel_of<RoundingJob, pk_round_rows_args>(false);

}  // namespace pk::PK_ISA

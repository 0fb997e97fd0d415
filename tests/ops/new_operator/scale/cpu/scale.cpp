// Compiled once for each level. Workers take even shares of x, a pair of vectors at a time.
#include "../../runtime/cpu/simd/rows.h"
#include "../../runtime/cpu/work.h"
#include "../abi.h"

namespace pk::PK_ISA {
namespace {

class ScaleJob {
 public:
  ScaleJob(const pk_scale_args& args, Arena& arena) : a_(args), values_(arena.take(kPairLanes)) {}

  int64_t most_workers() const { return a_.x.shape[0] >> 15; }

  void run(const Worker& worker) {
    const Range mine = share_of(a_.x.shape[0], worker);
    const float factor = a_.factor;
    for (int64_t at = mine.begin; at < mine.end; at += kPairLanes) {
      const int64_t count = min<int64_t>(kPairLanes, mine.end - at);
      read_row(values_, row_of(a_.x, 0, at), count);
      const Pair values = load_halves(values_);
      store_halves(values_, {values.first * factor, values.second * factor});
      write_row(row_of(a_.out, 0, at), values_, count);
    }
  }

 private:
  const pk_scale_args& a_;
  float* const values_;
};

}  // namespace

extern const Kernel<pk_scale_args> kScale = kernel_of<ScaleJob, pk_scale_args>(false);

}  // namespace pk::PK_ISA

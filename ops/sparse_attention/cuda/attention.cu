// Sparse attention on tensor cores.
//
// Queries see different rows, but a query's heads all see the same. So a block is one query, and
// its heads are the rows of both matrix products. The more heads a block has, the less often a row
// is gathered, and prefill takes up to 64. Decode has too few queries to fill the GPU that way. It
// takes fewer heads, and at last cuts each query's rows into parts, which a second launch merges.
#include "../validate.h"
#include "attend.cuh"
#include "merge.cuh"

namespace pk::cuda::sparse {

// An estimate of the tiles that repay a part's own q, its fp32 sums and the second launch.
constexpr int kFewestPartTiles = 4;

pk_sparse_attention_args supported(const pk_sparse_attention_args* given) {
  const pk_sparse_attention_args a = validated(given);
  if (a.q.dtype == PK_FLOAT32) {
    throw Error{PK_UNSUPPORTED, "q and kv are float32, expected bfloat16 or float16"};
  }
  if (a.q.shape[2] % kVectorElements) {
    throw Error{PK_UNSUPPORTED, "the head size is D = " + std::to_string(a.q.shape[2]) +
                                    ", expected one of the multiples of 8"};
  }
  const auto aligned = [](const pk_tensor& t, int rank) {
    return !present(t) || !elements_of(t, rank) || rows_aligned(t, rank);
  };
  if (!aligned(a.q, 3) || !aligned(a.kv, 2) || !aligned(a.entries, 2) || !aligned(a.out, 3)) {
    throw Error{PK_UNSUPPORTED,
                "each row of q, kv, entries and out must start on a multiple of 16 bytes"};
  }
  // Tiles times parts are counted in 32 bits.
  if (std::max({a.kv.shape[0], a.entries.shape[0], a.indices.shape[1]}) > 1 << 30) {
    throw Error{PK_UNSUPPORTED, "N, E or K is over 2^30; split the call"};
  }
  return a;
}

class Call {
 public:
  Call(const pk_sparse_attention_args* args, const pk_context* context)
      : a_(supported(args)), context_(read_struct(context)), device_(context_) {
    const int multiprocessors = device_.multiprocessors();
    while (block_heads_ < std::min<int64_t>(a_.q.shape[1], 64) && blocks() > multiprocessors) {
      block_heads_ *= 2;
    }
    if (block_heads_ == 16 && blocks() > 0) {
      const int64_t parts = std::min(multiprocessors / blocks(), likely_tiles() / kFewestPartTiles);
      parts_ = std::clamp<int64_t>(parts, 1, kMostParts);
    }
  }

  int64_t workspace_bytes() const {
    return parts_ > 1 ? all_heads() * parts_ * (a_.q.shape[2] * sizeof(float) + sizeof(Softmax))
                      : 0;
  }

  void run() const {
    require_workspace(context_, workspace_bytes());
    a_.q.dtype == PK_BFLOAT16 ? launch<PK_BFLOAT16>() : launch<PK_FLOAT16>();
  }

 private:
  int64_t all_heads() const { return a_.q.shape[0] * a_.q.shape[1]; }
  int64_t head_blocks() const { return ceil_div(a_.q.shape[1], block_heads_); }
  int64_t blocks() const { return a_.q.shape[0] * head_blocks() * parts_; }

  // The host cannot see the ranges. In a decode step, each query has its own share of the rows.
  int64_t likely_tiles() const {
    const int64_t queries = a_.q.shape[0];
    const int64_t chosen =
        present(a_.indices) ? a_.indices.shape[1] : a_.entries.shape[0] / queries;
    return ceil_div(a_.kv.shape[0] / queries, kTileRows) + ceil_div(chosen, kTileRows);
  }

  template <int kDtype>
  void launch() const {
    Params p = {a_, float(a_.scale), uint32_t(head_blocks()), uint32_t(parts_)};
    if (parts_ > 1) {
      p.part_sums = static_cast<float*>(context_.workspace);
      p.part_softmax =
          reinterpret_cast<Softmax*>(p.part_sums + all_heads() * parts_ * a_.q.shape[2]);
    }
    const auto start = [&](auto kernel, auto shape) {
      device_.launch(kernel, p, blocks(), shape.kThreads, shape.kSharedBytes);
    };
    if (block_heads_ == 16) start(attend16<kDtype>, BlockShape<16>{});
    if (block_heads_ == 32) start(attend32<kDtype>, BlockShape<32>{});
    if (block_heads_ == 64) start(attend64<kDtype>, BlockShape<64>{});
    if (parts_ > 1) device_.launch(merge, p, all_heads(), kMergeThreads);
  }

  pk_sparse_attention_args a_;
  pk_context context_;
  Device device_;
  int block_heads_ = 16;
  int parts_ = 1;
};

}  // namespace pk::cuda::sparse

PK_ENTRY_POINTS(pk_sparse_attention, pk_sparse_attention_args,
                pk::cuda::sparse::Call(args, context))

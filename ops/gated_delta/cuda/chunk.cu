// The chunked gated delta rule on tensor cores.
//
// Within a chunk of 32 tokens, let G be the running sum of g, D[i][j] = exp(G_i - G_j) for i >= j,
// and T = (I + diag(beta) strictly_lower(K K^T))^-1. Decay scales the rows of that system and
// unscales its columns, so it can be left out of the inverse. From the state S before the chunk:
//
//   R = V - diag(a) K S              a = exp(G)
//   O = diag(b) Q S + P R            b = scale * a,  P = scale * (D * (lower(Q K^T) T)) diag(beta)
//   S = exp(G_last) S + K^T U R      U = T diag(D[last] * beta)
//
// The norms of q and k fold into a, b, P and U, so q and k are never rounded again.
//
// `prepare` finds a, b, P and U for all chunks at once, and `scan` runs those three lines in order.
// That is two launches. When there are too few heads to fill the GPU, sequences are cut into
// segments, each of which maps its first state to its last as S -> M S + B. `summarise` finds those
// maps in parallel, `link` chains them, and `scan` then runs all segments at once.
#include <cmath>

#include "link.cuh"
#include "prepare.cuh"
#include "scan.cuh"

namespace pk::cuda::delta {

// Estimated times, in units of one chunk of `scan`, from each kernel's shared-memory traffic and
// instruction count. They only choose the number of segments.
constexpr double kSummariseChunkCost = 0.6;
constexpr double kLinkSegmentCost = 2;
constexpr double kExtraLaunchesCost = 8;
// Two segments could save a fifth at best, which is within the error of those estimates.
constexpr int kFewestSegments = 3;
constexpr int kMostSegments = 64;
// Tokens within a segment are counted in 32 bits.
constexpr int64_t kMostTokens = INT_MAX - kStages * kChunk;

// The tokens in a segment, or 0 to leave sequences whole.
int64_t choose_segment(const pk_gated_delta_args& a, int64_t sequences, int multiprocessors) {
  if (sequences == 0) return 0;
  // The host cannot see packed lengths. They may be N equal ones, or one long prompt among decode
  // steps. Planning for the geometric mean of N and 1 limits the loss either way.
  if (present(a.cu_seqlens)) sequences = std::lround(std::sqrt(sequences));
  const int64_t chunks = ceil_div(a.v.shape[0] * a.v.shape[1], sequences * kChunk);
  const auto waves = [&](int64_t segments, int64_t columns) {
    const int64_t blocks = sequences * segments * a.v.shape[2] * ceil_div(columns, kBlockColumns);
    return ceil_div(blocks, multiprocessors);
  };
  int64_t best = 0;
  double least = chunks * waves(1, a.v.shape[3]);
  for (int segments = kFewestSegments; segments <= kMostSegments && segments <= chunks;
       ++segments) {
    const int64_t length = ceil_div(chunks, segments);
    const double passes = waves(segments, a.v.shape[3]) +
                          waves(segments - 1, kKeySize + a.v.shape[3]) * kSummariseChunkCost;
    const double cost = length * passes + (segments - 1) * kLinkSegmentCost + kExtraLaunchesCost;
    if (cost < least) {
      least = cost;
      best = length * kChunk;
    }
  }
  return best;
}

class ChunkCall {
 public:
  ChunkCall(const pk_gated_delta_args* args, const pk_context* context)
      : a_(supported(args, DeltaMode::kChunk)),
        context_(read_struct(context)),
        device_(context_),
        sequences_(sequence_count(a_.cu_seqlens, a_.v.shape[0])),
        segment_(choose_segment(a_, sequences_, device_.multiprocessors())),
        chunks_(a_.cu_seqlens, a_.v, kChunk),
        segments_(a_.cu_seqlens, a_.v, segment_ ? segment_ : a_.v.shape[1] + 1) {
    if (a_.v.shape[1] > kMostTokens) {
      throw Error{PK_UNSUPPORTED, "T is about 2^31 or more; split the call"};
    }
  }

  int64_t workspace_bytes() const {
    const pk_tensor layout = maps();
    return record_bytes() + layout.shape[0] * layout.stride[0] * sizeof(float);
  }

  void run() const {
    require_workspace(context_, workspace_bytes());
    a_.q.dtype == PK_BFLOAT16 ? launch<PK_BFLOAT16>() : launch<PK_FLOAT16>();
  }

 private:
  int64_t heads() const { return a_.v.shape[2]; }
  int64_t record_bytes() const { return chunks_.count() * heads() * sizeof(Record); }

  pk_tensor maps() const {
    if (!segment_) return {};
    const int64_t columns = kKeySize + a_.v.shape[3], map_size = columns * kKeySize;
    return {nullptr,
            PK_FLOAT32,
            {segments_.count(), heads(), kKeySize, columns},
            {heads() * map_size, map_size, 1, kKeySize}};
  }

  int64_t scan_blocks(int64_t columns) const {
    return segments_.count() * heads() * ceil_div(columns, kBlockColumns);
  }

  template <int kDtype>
  void launch() const {
    auto* records = static_cast<Record*>(context_.workspace);
    ChunkParams p = {a_,
                     float(a_.scale),
                     chunks_,
                     segments_,
                     records,
                     maps(),
                     slots_to_check(context_, a_.state_indices, 1)};
    const int64_t key_heads = a_.q.shape[2], columns = a_.v.shape[3];
    const int64_t warps_per_chunk = key_heads * ceil_div(heads() / key_heads, kHeadsPerWarp);
    device_.launch(prepare<kDtype>, p, chunks_.count() * warps_per_chunk, kWarp);
    if (segment_) {
      p.maps.data = records + chunks_.count() * heads();
      device_.launch(summarise<kDtype>, p, scan_blocks(kKeySize + columns), kScanThreads,
                     kScanSharedBytes);
      device_.launch(link, p, sequences_ * heads() * (columns / kLinkColumns), kKeySize);
    }
    device_.launch(scan<kDtype>, p, scan_blocks(columns), kScanThreads, kScanSharedBytes);
  }

  pk_gated_delta_args a_;
  pk_context context_;
  Device device_;
  int64_t sequences_;
  int64_t segment_;
  Tiling chunks_;
  Tiling segments_;
};

}  // namespace pk::cuda::delta

PK_ENTRY_POINTS(pk_gated_delta_chunk, pk_gated_delta_args,
                pk::cuda::delta::ChunkCall(args, context))

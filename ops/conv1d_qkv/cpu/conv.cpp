// The fused convolution on the CPU: dividing a call into tasks, and keeping the cache.
//
// A task is a slab of channels over a run of tokens. It packs the slab's filters once, then walks
// the tokens a tile at a time and the slab a head at a time; tile.h has the arithmetic. Only a
// sequence's first tile reads the cache, and the same task then rewrites those channels of it from
// x, so workers never race on a slot.
#include "../../runtime/cpu/snapshot_slots.h"
#include "../../runtime/cpu/work.h"
#include "slabs.h"
#include "tile.h"

namespace pk::PK_ISA {
namespace {

// Rows of 8 KiB stream well, and their filters (80 KiB) stay in L2.
constexpr int64_t kWideSlab = 4096;
// With few tokens, narrower slabs give more workers a share.
constexpr int64_t kNarrowSlab = 512;
// Enough tokens that packing the filters is a small part of a task.
constexpr int64_t kTaskTokens = 256;

struct Slab : Channels {
  char* out;  // the first channel, of the first token
  int64_t out_pitch;
};

// A sequence's part in the cache.
struct Cache {
  int64_t slot;
  int64_t source;       // the slot that holds the past tokens, or kPadding for zeros
  int64_t history_end;  // the column after the newest past token
};

using Convolve = void (*)(Pair*, const char* const*, int64_t, const Filters*, int64_t, int,
                          const Upcoming*);

template <class In, int kTokens>
Convolve convolve_for(const pk_conv1d_qkv_args& a) {
  if (!(a.flags & PK_CONV1D_SILU)) return convolve<In, kTokens, Activation::kNone>;
  if (a.out.dtype == PK_FLOAT32) return convolve<In, kTokens, Activation::kSilu32>;
  return convolve<In, kTokens, Activation::kSilu16>;
}

class ConvJob {
 public:
  ConvJob(const pk_conv1d_qkv_args& args, Arena& arena)
      : a_(args),
        tokens_(args.x.shape[1]),
        rows_(args.x.shape[0] * tokens_),
        width_(args.weight.shape[1]),
        sequences_(sequence_count(args.cu_seqlens, args.x.shape[0])),
        slab_channels_(rows_ >= kTaskTokens ? kWideSlab : kNarrowSlab),
        longest_piece_(round_up(max(normalised_head(args), kPlainPiece), kPairLanes)),
        filters_(arena.take<Filters>(max(slab_channels_, longest_piece_) / kPairLanes)),
        result_(arena.take<Pair>(longest_piece_ / kPairLanes * kTileTokens)),
        staged_(arena.take((kHistory + kTileTokens) * longest_piece_)) {}

  // About 10 us of work for each. Reading the filters and a cache costs as much as several tokens.
  int64_t most_workers() const { return (rows_ + 8 * sequences_) * a_.x.shape[2] >> 14; }

  void run(const Worker& worker) {
    if (a_.out.shape[0] == 0) return;
    with_type(a_.x.dtype, [&](auto in) { direct_ = convolve_for<decltype(in), kTileTokens>(a_); });
    zero(reinterpret_cast<float*>(result_), longest_piece_ * kTileTokens);
    int64_t slabs = 0;
    while (slab_at(slabs).count) ++slabs;
    // Short calls are cut finer, so that every worker has a few tasks.
    const int64_t wanted = ceil_div(4 * worker.count, max<int64_t>(slabs, 1));
    const int64_t step = clamp_index(ceil_div(rows_, wanted), 16, kTaskTokens);
    const int64_t runs = ceil_div(rows_, step);
    int64_t packed = -1;
    for (int64_t task; (task = claim_task(worker)) < slabs * runs;) {
      const Slab slab = slab_at(task / runs);
      if (packed != slab.first) pack_filters(slab);
      packed = slab.first;
      run_task(slab, {task % runs * step, min(rows_, (task % runs + 1) * step)});
    }
  }

 private:
  Slab slab_at(int64_t index) const {
    const Channels slab = slab_channels(a_, slab_channels_, index);
    const int64_t at = slab.part_first * rows_ + slab.first - slab.part_first;
    return {slab, static_cast<char*>(a_.out.data) + at * out_bytes(), slab.part_count};
  }

  int64_t out_bytes() const { return element_bytes(a_.out.dtype); }

  // Calls body(first channel within the slab, channels, their filters) for each piece.
  template <class Body>
  PK_INLINE void for_pieces(const Slab& slab, Body body) const {
    Filters* filters = filters_;
    for (int64_t at = 0; at < slab.count; at += slab.piece) {
      body(at, min(slab.piece, slab.count - at), filters);
      filters += ceil_div(slab.piece, kPairLanes);
    }
  }

  void pack_filters(const Slab& slab) {
    const float scale = a_.flags & PK_CONV1D_SILU ? kSiluScale : 1;
    for_pieces(slab, [&](int64_t at, int64_t count, Filters* filters) {
      for (int tap = 0; tap <= kTaps; ++tap) {
        const bool is_bias = tap == kTaps;
        if (is_bias ? a_.bias.dtype == PK_ABSENT : tap < kTaps - width_) {
          zero(staged_, longest_piece_);
        } else if (is_bias) {
          read_row(staged_, row_of(a_.bias, 0, slab.first + at), count);
        } else {
          read_row(staged_, row_of(a_.weight, 0, slab.first + at, tap - (kTaps - width_)), count);
        }
        for (int64_t p = 0; p * kPairLanes < count; ++p) {
          const Pair values = load_even_odd(staged_ + p * kPairLanes);
          (is_bias ? filters[p].bias[0] : filters[p].taps[0][tap]) = values.first * scale;
          (is_bias ? filters[p].bias[1] : filters[p].taps[1][tap]) = values.second * scale;
        }
      }
    });
  }

  int64_t first_row(Span span) const { return span.batch * tokens_ + span.first; }

  // Runs the tiles that start in `rows`, which number the tokens of the whole batch.
  void run_task(const Slab& slab, Range rows) {
    for (int64_t n = sequence_at(a_, rows.begin); n < sequences_; ++n) {
      const Span span = sequence_span(a_.cu_seqlens, n, tokens_);
      if (first_row(span) >= rows.end) break;
      const Cache cache = cache_of(n);
      if (cache.slot == kPadding) {
        zero_outputs(slab, span, rows);
        continue;
      }
      const int64_t begin = round_up(max<int64_t>(0, rows.begin - first_row(span)), kTileTokens);
      const int64_t end = min(span.length, rows.end - first_row(span));
      for (int64_t t = begin; t < end; t += kTileTokens) run_tile(slab, span, cache, t);
      if (begin > 0 || end <= 0) continue;
      // Before the cache, whose old columns an early snapshot needs.
      for_snapshots(a_, n, [&](Snapshot at) {
        save_inputs(a_.snapshots, at.slot, slab, {span.batch, span.first, at.offset}, cache);
      });
      if (a_.conv_states.dtype != PK_ABSENT) {
        save_inputs(a_.conv_states, cache.slot, slab, span, cache);
      }
    }
    zero_outputs(slab, unused_span(a_.cu_seqlens, tokens_), rows);
  }

  void zero_outputs(const Slab& slab, Span span, Range rows) const {
    const int64_t end = min(rows.end, first_row(span) + span.length);
    for (int64_t row = max(rows.begin, first_row(span)); row < end; ++row) {
      __builtin_memset(slab.out + row * slab.out_pitch * out_bytes(), 0, slab.count * out_bytes());
    }
  }

  bool verifying() const { return a_.num_accepted_tokens.dtype != PK_ABSENT; }

  Cache cache_of(int64_t n) const {
    const int64_t columns = a_.conv_states.shape[2];
    const int64_t rollback = rollback_column(a_.num_accepted_tokens, n, columns - (width_ - 1));
    const int64_t slots = a_.conv_states.shape[0];
    const int64_t slot = pool_slot(a_.cache_indices, n, 0, slots, a_.pad_slot_id);
    return {slot, read_slot(a_, n, slot, slots), verifying() ? rollback + width_ - 1 : columns};
  }

  // Token t of the sequence from `channel` on; the cache holds those before token 0.
  Row input(Span span, const Cache& cache, int64_t t, int64_t channel) const {
    if (t >= 0) return row_of(a_.x, 2, span.batch, span.first + t, channel);
    return row_of(a_.conv_states, 1, cache.source, channel, cache.history_end + t);
  }

  void run_tile(const Slab& slab, Span span, const Cache& cache, int64_t t) {
    const int64_t tokens = min<int64_t>(kTileTokens, span.length - t);
    const bool interior = t > 0 && tokens == kTileTokens && width_ == kTaps;
    const char* rows[kHistory + kTileTokens];
    for (int i = 0; interior && i < kHistory + kTileTokens; ++i) {
      rows[i] = input(span, cache, t + i - kHistory, slab.first).data;
    }
    const bool has_next = interior && t + 2 * kTileTokens <= span.length;
    const int64_t in_bytes = element_bytes(a_.x.dtype), out_pitch = slab.out_pitch * out_bytes();
    char* out = slab.out + (first_row(span) + t) * out_pitch;

    for_pieces(slab, [&](int64_t at, int64_t count, const Filters* filters) PK_INLINE_LAMBDA {
      if (interior && count % kPairLanes == 0) {
        const int64_t in_pitch = a_.x.stride[1] * in_bytes;
        const Upcoming upcoming{rows[kHistory] + kTileTokens * in_pitch + at * in_bytes, in_pitch,
                                out + kTileTokens * out_pitch + at * out_bytes(), out_pitch,
                                kPairLanes * out_bytes()};
        direct_(result_, rows, at, filters, count / kPairLanes, kTaps,
                has_next ? &upcoming : nullptr);
      } else {
        convolve_staged(span, cache, t, slab.first + at, count, filters);
      }
      with_type(a_.out.dtype, [&](auto type) PK_INLINE_LAMBDA {
        using Out = decltype(type);
        (slab.normalise ? emit<Out, true> : emit<Out, false>)(out + at * out_bytes(),
                                                              slab.out_pitch, result_, tokens,
                                                              count);
      });
    });
  }

  // Edges go through fp32 rows padded with zeros: a sequence's ends, odd heads, short filters.
  void convolve_staged(Span span, const Cache& cache, int64_t t, int64_t channel, int64_t count,
                       const Filters* filters) {
    const bool single = span.length - t == 1;
    const char* rows[kHistory + kTileTokens];
    for (int64_t i = 0; i < kHistory + (single ? 1 : kTileTokens); ++i) {
      float* row = staged_ + i * longest_piece_;
      const int64_t source = t + i - kHistory;
      if (i < kTaps - width_ || source >= span.length || (source < 0 && cache.source == kPadding)) {
        zero(row, round_up(count, kPairLanes));
      } else {
        read_row(row, input(span, cache, source, channel), count);
      }
      rows[i] = reinterpret_cast<const char*>(row);
    }
    const Convolve staged =
        single ? convolve_for<float, 1>(a_) : convolve_for<float, kTileTokens>(a_);
    staged(result_, rows, 0, filters, ceil_div(count, kPairLanes), width_, nullptr);
  }

  // Columns only move towards the front, so copying in order overwrites none that is still needed.
  void save_inputs(const pk_tensor& pool, int64_t slot, const Slab& slab, Span span,
                   const Cache& cache) const {
    const int64_t columns = pool.shape[2];
    const int64_t oldest = verifying() ? -(width_ - 2) : span.length - columns;
    for (int64_t column = 0; column < min(columns, span.length - oldest); ++column) {
      const Row to = row_of(pool, 1, slot, slab.first, column);
      if (oldest + column < 0 && cache.source == kPadding) {
        zero_row(to, slab.count);
      } else {
        copy_row(to, input(span, cache, oldest + column, slab.first), slab.count);
      }
    }
  }

  const pk_conv1d_qkv_args& a_;
  const int64_t tokens_;
  const int64_t rows_;
  const int64_t width_;
  const int64_t sequences_;
  const int64_t slab_channels_;
  const int64_t longest_piece_;
  Filters* const filters_;
  Pair* const result_;
  float* const staged_;
  Convolve direct_ = nullptr;
};

}  // namespace

extern const Kernel<pk_conv1d_qkv_args> kConv1dQkv = kernel_of<ConvJob, pk_conv1d_qkv_args>(false);

}  // namespace pk::PK_ISA

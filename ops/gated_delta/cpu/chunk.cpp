// The chunked gated delta rule on the CPU: dividing a call among workers, and moving its data.
//
// The unit of work is one panel of one head's state, carried through a whole sequence. Each worker
// takes an equal run of units, so even a single head feeds several threads, and no result depends
// on the split. Neighbouring units advance together, chunk by chunk. Those of one key head share
// the Q/K work, and all share a token's pages, which saves TLB misses. chunk_math.h has the
// arithmetic.
#include "../../runtime/cpu/snapshot_slots.h"
#include "chunk_math.h"

namespace pk::PK_ISA {
namespace {

// The state that advances together stays within half of L2, which has 1 MiB or more with AVX-512.
constexpr int64_t kResidentStateBytes = (kLanes == 16 ? 512 : 256) << 10;
// Loading and storing a state costs about as much as this many tokens.
constexpr int64_t kStateCostInTokens = 6;

// One sequence's state in a tensor of states. A null tensor reads as zeros and ignores writes.
struct StateSlot {
  const pk_tensor* tensor;
  int64_t slot;
};

template <class Words>
class ChunkJob {
 public:
  ChunkJob(const pk_gated_delta_args& args, Arena& arena)
      : a_(args),
        shape_(args),
        key_rows_(round_up(shape_.key_size, kPairLanes)),
        head_panels_(ceil_div(shape_.value_size, kPanel)),
        resident_(min(shape_.heads * head_panels_,
                      kResidentStateBytes / (key_rows_ * kPanel * (kPaired ? 6 : 4)))),
        chunk_(arena.take<Chunk<Words>>()),
        values_(arena.take(resident_ * key_rows_ * kPanel)),
        words_(kPaired ? arena.take(resident_ * key_rows_ / 2 * kPanel) : values_) {}

  int64_t most_workers() const {
    // About 20 us of work for each.
    const int64_t head_tokens = (a_.q.shape[0] * shape_.tokens + shape_.sequences) * shape_.heads;
    return min(shape_.sequences * shape_.heads * head_panels_, head_tokens / 16);
  }

  void run(const Worker& worker) {
    chunk_->key_rows = key_rows_;
    zero_outputs(a_.out, unused_span(a_.cu_seqlens, shape_.tokens), worker);
    const int64_t units = shape_.heads * head_panels_;
    int64_t total = 0;
    for (int64_t n = 0; n < shape_.sequences; ++n) total += units * unit_cost(n);

    const Range mine = share_of(total, worker);
    int64_t start = 0;
    for (int64_t n = 0; n < shape_.sequences; ++n) {
      const int64_t cost = unit_cost(n);
      if (is_padding(n)) zero_outputs(a_.out, span_of(n), worker);
      if (cost == 0) continue;
      const auto unit_at = [&](int64_t at) {
        return clamp_index((at - start + cost / 2) / cost, 0, units);
      };
      run_sequence(n, {unit_at(mine.begin), unit_at(mine.end)});
      start += units * cost;
    }
  }

 private:
  static constexpr bool kPaired = Chunk<Words>::kPaired;
  static constexpr int64_t kLength = Chunk<Words>::kLength;

  bool pooled() const { return a_.states.dtype != PK_ABSENT; }
  Span span_of(int64_t n) const { return sequence_span(a_.cu_seqlens, n, shape_.tokens); }

  int64_t slot_of(int64_t n) const {
    return pool_slot(a_.state_indices, n, 0, a_.states.shape[0], a_.pad_slot_id);
  }

  bool is_padding(int64_t n) const { return slot_of(n) == kPadding; }

  int64_t unit_cost(int64_t n) const {
    const int64_t length = span_of(n).length;
    return is_padding(n) || (length == 0 && pooled()) ? 0 : length + kStateCostInTokens;
  }

  void run_sequence(int64_t n, Range units) {
    const auto if_present = [](const pk_tensor& t) { return t.dtype == PK_ABSENT ? nullptr : &t; };
    StateSlot from{if_present(a_.initial_state), n}, to{if_present(a_.final_state), n};
    if (pooled()) {
      to = {&a_.states, slot_of(n)};
      const int64_t source = read_slot(a_, n, to.slot, a_.states.shape[0]);
      if (source != kPadding) from = {&a_.states, source};
    }
    const int64_t group_units = shape_.group * head_panels_;
    while (units.begin < units.end) {
      Range together{units.begin, min(units.end, units.begin + resident_)};
      // A key head is cut only if it does not fit, since each part repeats its Q/K work.
      const int64_t whole_groups = together.end / group_units * group_units;
      if (together.end < units.end && whole_groups > units.begin) together.end = whole_groups;
      for (int64_t unit = together.begin; unit < together.end; ++unit) {
        load_panel(panel(unit - together.begin), from, unit);
      }
      // Chunks start afresh after a snapshot, so a call that resumes from it gives the same bits.
      const Span span = span_of(n);
      int64_t done = 0;
      const auto advance_to = [&](int64_t end, StateSlot saved) {
        scan({span.batch, span.first + done, end - done}, together);
        done = end;
        for (int64_t unit = together.begin; saved.tensor && unit < together.end; ++unit) {
          store_panel(saved, unit, panel(unit - together.begin));
        }
      };
      for_snapshots(a_, n, [&](Snapshot at) { advance_to(at.offset, {&a_.snapshots, at.slot}); });
      advance_to(span.length, to);
      units.begin = together.end;
    }
  }

  Panel panel(int64_t index) const {
    const int64_t size = key_rows_ * kPanel;
    return {values_ + index * size, words_ + index * size / Words::kValues};
  }

  void scan(Span span, Range units) {
    const int64_t group_units = shape_.group * head_panels_;
    for (int64_t done = 0; done < span.length; done += kLength) {
      const Span now{span.batch, span.first + done, min(kLength, span.length - done)};
      const Span next{span.batch, now.first + kLength,
                      clamp_index(span.length - done - kLength, 0, kLength)};
      for (int64_t unit = units.begin; unit < units.end;) {
        const int64_t end = min(units.end, round_up(unit + 1, group_units));
        run_group(now, next, {unit, end}, units.begin);
        unit = end;
      }
    }
  }

  // One chunk of units that share a key head. `first` is the unit in the first panel.
  void run_group(Span now, Span next, Range units, int64_t first) {
    const int64_t key_head = units.begin / head_panels_ / shape_.group;
    for (int64_t i = 0; i < now.length; ++i) {
      chunk_->stage_token(i, row_of(a_.q, 3, now.batch, now.first + i, key_head),
                          row_of(a_.k, 3, now.batch, now.first + i, key_head), shape_.key_size);
    }
    chunk_->prepare_keys(now.length, a_.scale, a_.l2norm);
    for (int64_t unit = units.begin; unit < units.end;) {
      const int64_t head = unit / head_panels_, end = min(units.end, (head + 1) * head_panels_);
      run_head(now, next, head, {unit, end}, units, unit - first);
      unit = end;
    }
  }

  // One chunk of those panels of a head that are among `all`, the units of its key head.
  void run_head(Span now, Span next, int64_t head, Range units, Range all, int64_t first_panel) {
    const int64_t column = units.begin % head_panels_ * kPanel, panels = units.end - units.begin;
    const int64_t columns = min(panels * kPanel, shape_.value_size - column);
    read_gates(chunk_->g, chunk_->beta, a_, now.batch, now.first, head, now.length);
    for (int64_t i = 0; i < now.length; ++i) {
      read_row(chunk_->values[i], row_of(a_.v, 3, now.batch, now.first + i, head, column), columns);
    }
    if (now.length % 2) zero(chunk_->values[now.length], panels * kPanel);
    chunk_->prepare_head();

    // This head's rows of the next chunk, and its share of the group's.
    Lookahead& lookahead = chunk_->lookahead;
    lookahead.clear();
    const auto share = [&](int64_t unit) {
      return next.length * (unit - all.begin) / (all.end - all.begin);
    };
    queue_keys({next.batch, next.first + share(units.begin), share(units.end) - share(units.begin)},
               head);
    for (int64_t t = next.first; t < next.first + next.length; ++t) {
      const int64_t bytes = columns * element_bytes(a_.v.dtype);
      lookahead.add(row_of(a_.v, 3, next.batch, t, head, column).data, bytes);
      lookahead.add(row_of(a_.out, 3, next.batch, t, head, column).data, bytes);
    }
    lookahead.spread_over(panels * chunk_->tiles_per_panel());

    for (int64_t p = 0; p < panels; ++p) chunk_->advance(panel(first_panel + p), p * kPanel);
    for (int64_t i = 0; i < now.length; ++i) {
      write_row(row_of(a_.out, 3, now.batch, now.first + i, head, column), chunk_->values[i],
                columns);
    }
  }

  void queue_keys(Span rows, int64_t head) {
    const int64_t bytes = shape_.key_size * element_bytes(a_.q.dtype);
    for (int64_t t = rows.first; t < rows.first + rows.length; ++t) {
      chunk_->lookahead.add(row_of(a_.q, 3, rows.batch, t, head / shape_.group).data, bytes);
      chunk_->lookahead.add(row_of(a_.k, 3, rows.batch, t, head / shape_.group).data, bytes);
      chunk_->lookahead.add(row_of(a_.g, 1, rows.batch, t, head).data, 1);
      chunk_->lookahead.add(row_of(a_.beta, 1, rows.batch, t, head).data, 1);
    }
  }

  void load_panel(Panel state, StateSlot from, int64_t unit) {
    const int64_t head = unit / head_panels_, column = unit % head_panels_ * kPanel;
    const int64_t columns = min<int64_t>(kPanel, shape_.value_size - column);
    zero(state.values, key_rows_ * kPanel);
    if (from.tensor && is_v_first(*from.tensor)) {
      for (int64_t c = 0; c < columns; c += kLanes) {
        for (int64_t i = 0; i < kLanes; ++i) {
          if (c + i >= columns) {
            zero(chunk_->values[i], key_rows_);
            continue;
          }
          read_row(chunk_->values[i], row_of(*from.tensor, 2, from.slot, head, 0, column + c + i),
                   shape_.key_size);
        }
        for (int64_t row = 0; row < key_rows_; row += kLanes) {
          transpose_square(state.values + row * kPanel + c, kPanel, &chunk_->values[0][row],
                           kPitch);
        }
      }
    } else if (from.tensor) {
      for (int64_t row = 0; row < shape_.key_size; ++row) {
        read_row(state.values + row * kPanel, row_of(*from.tensor, 3, from.slot, head, row, column),
                 columns);
      }
    }
    for (int64_t row = 0; kPaired && row < key_rows_; row += 2) {
      Tile<2> tile;
      tile.each(
          [&](F32& value, int r, int c) { value = load(state.values + (row + r) * kPanel + c); });
      Chunk<Words>::store_words(state.words, row, tile);
    }
  }

  void store_panel(StateSlot to, int64_t unit, Panel state) {
    const int64_t head = unit / head_panels_, column = unit % head_panels_ * kPanel;
    const int64_t columns = min<int64_t>(kPanel, shape_.value_size - column);
    if (!is_v_first(*to.tensor)) {
      for (int64_t row = 0; row < shape_.key_size; ++row) {
        write_row(row_of(*to.tensor, 3, to.slot, head, row, column), state.values + row * kPanel,
                  columns);
      }
      return;
    }
    for (int64_t c = 0; c < columns; c += kLanes) {
      for (int64_t row = 0; row < key_rows_; row += kLanes) {
        transpose_square(&chunk_->values[0][row], kPitch, state.values + row * kPanel + c, kPanel);
      }
      for (int64_t i = 0; i < min<int64_t>(kLanes, columns - c); ++i) {
        write_row(row_of(*to.tensor, 2, to.slot, head, 0, column + c + i), chunk_->values[i],
                  shape_.key_size);
      }
    }
  }

  const pk_gated_delta_args& a_;
  const DeltaShape shape_;
  const int64_t key_rows_;
  const int64_t head_panels_;
  const int64_t resident_;  // the most units that advance together
  Chunk<Words>* const chunk_;
  float* const values_;
  float* const words_;
};

constexpr auto kFp32Kernel = kernel_of<ChunkJob<Fp32Words>, pk_gated_delta_args>(true);

}  // namespace

#ifdef PK_HAS_BF16_DOT
static const Kernel<pk_gated_delta_args>& kernel_for(const pk_gated_delta_args& args) {
  static constexpr auto kBf16Kernel = bf16_kernel_of<ChunkJob, pk_gated_delta_args>(true);
  // In small heads the keys are nearly parallel, so the roundings to bf16 add up, not average out.
  const bool wide = min(args.q.shape[3], args.v.shape[3]) >= 32;
  return args.q.dtype == PK_BFLOAT16 && wide ? kBf16Kernel : kFp32Kernel;
}

extern const Kernel<pk_gated_delta_args> kGatedDeltaChunk = {
    [](const auto& args) { return kernel_for(args).plan(args); },
    [](const auto& args, const Worker& worker) { kernel_for(args).work(args, worker); }, true};
#else
extern const Kernel<pk_gated_delta_args> kGatedDeltaChunk = kFp32Kernel;
#endif

}  // namespace pk::PK_ISA

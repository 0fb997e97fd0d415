// A head at a time, in fp32 in L1, rounded once. A token's angles are staged once for all its
// heads. Workers take even shares of the heads.
#include "../../runtime/cpu/simd/rows.h"
#include "../../runtime/cpu/work.h"
#include "../abi.h"

namespace pk::PK_ISA {
namespace {

class NormRope {
 public:
  NormRope(const pk_norm_rope_args& args, Arena& arena)
      : a_(args),
        width_(args.x.shape[2]),
        turned_(args.cos.shape[1]),
        head_(arena.take(width_ + kPairLanes)),
        weights_(arena.take(width_ + kPairLanes)),
        cos_(arena.take(turned_ + kPairLanes)),
        sin_(arena.take(turned_ + kPairLanes)),
        partners_(arena.take(turned_ + kPairLanes)) {}

  // About 10 us of work for each.
  int64_t most_workers() const { return a_.x.shape[0] * a_.x.shape[1] * width_ >> 15; }

  void run(const Worker& worker) {
    const int64_t heads = a_.x.shape[1];
    const Range rows = share_of(a_.x.shape[0] * heads, worker);
    if (rows.begin == rows.end) return;
    zero(head_, width_ + kPairLanes);
    zero(partners_, turned_ + kPairLanes);
    if (is_weighted()) read_weights();
    int64_t token = rows.begin / heads, head = rows.begin % heads;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      if (head == 0 || row == rows.begin) read_angles(token);
      const Row from = row_of(a_.x, 2, token, head);
      prefetch(row_of(a_.x, 2, token, head + 2).data, width_ * element_bytes(from.dtype));
      read_row(head_, from, width_);
      if (a_.normalises || is_weighted()) scale();
      a_.halves ? rotate_halves() : rotate_neighbours();
      write_row(row_of(a_.out, 2, token, head), head_, width_);
      if (++head == heads) head = 0, ++token;
    }
  }

 private:
  bool is_weighted() const { return a_.weight.dtype != PK_ABSENT; }

  void read_weights() const {
    read_row(weights_, row_of(a_.weight, 0, 0), width_);
    for (int64_t at = 0; at < width_; ++at) weights_[at] += float(a_.weight_offset);
  }

  void read_angles(int64_t token) const {
    read_row(cos_, row_of(a_.cos, 1, token), turned_);
    read_row(sin_, row_of(a_.sin, 1, token), turned_);
    if (a_.halves) {
      for (int64_t at = 0; at < turned_ / 2; ++at) sin_[at] = -sin_[at];
      // The last vector may reach values that do not turn.
      for (int64_t at = turned_; at < round_up(turned_, kLanes); ++at) cos_[at] = 1;
      return;
    }
    for (int64_t at = 0; at < turned_; at += kPairLanes) {
      store_halves(cos_ + at, load_even_odd(cos_ + at));
      store_halves(sin_ + at, load_even_odd(sin_ + at));
    }
  }

  PK_INLINE void scale() {
    float* const head = head_;
    const int64_t width = width_;
    F32 factor = splat(1);
    if (a_.normalises) {
      Pair squares = {};
      for (int64_t at = 0; at < width; at += kPairLanes) {
        const auto [a, b] = load_halves(head + at);
        squares = {fma(a, a, squares.first), fma(b, b, squares.second)};
      }
      factor /= __builtin_sqrtf(sum(squares.first + squares.second) / width + float(a_.eps));
    }
    const float* weights = is_weighted() ? weights_ : nullptr;
    for (int64_t at = 0; at < width; at += kLanes) {
      const F32 normed = load(head + at) * factor;
      store(head + at, weights ? normed * load(weights + at) : normed);
    }
  }

  PK_INLINE void rotate_halves() {
    const int64_t half = turned_ / 2;
    __builtin_memcpy(partners_, head_ + half, half * sizeof(float));
    __builtin_memcpy(partners_ + half, head_, half * sizeof(float));
    for (int64_t at = 0; at < turned_; at += kLanes) {
      const F32 across = load(partners_ + at) * load(sin_ + at);
      store(head_ + at, fma(load(head_ + at), load(cos_ + at), across));
    }
  }

  PK_INLINE void rotate_neighbours() {
    float* const turned = head_ + width_ - turned_;
    for (int64_t at = 0; at < turned_; at += kPairLanes) {
      const auto [even, odd] = load_even_odd(turned + at);
      const Pair cos = load_halves(cos_ + at), sin = load_halves(sin_ + at);
      store_even_odd(turned + at, {fma(even, cos.first, -odd * sin.first),
                                   fma(odd, cos.second, even * sin.second)});
    }
  }

  const pk_norm_rope_args& a_;
  const int64_t width_, turned_;
  float* const head_;
  float* const weights_;
  // For neighbours, in pairs of vectors: for the even values, and for the odd ones.
  float* const cos_;
  float* const sin_;
  float* const partners_;
};

}  // namespace

extern const Kernel<pk_norm_rope_args> kNormRope = kernel_of<NormRope, pk_norm_rope_args>(false);

}  // namespace pk::PK_ISA

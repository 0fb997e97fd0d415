// A head at a time, in fp32 in L1, rounded once. A token's angles are staged once for all its
// heads. Workers take even shares of the heads.
#include "../../runtime/cpu/simd/rows.h"
#include "../../runtime/cpu/work.h"
#include "../abi.h"

namespace pk::PK_ISA {
namespace {

struct Scaled {
  const float* values;
  const float* weights;
  F32 factor;

  PK_INLINE F32 vector(int64_t at) const {
    const F32 normed = load(values + at) * factor;
    return weights ? normed * load(weights + at) : normed;
  }

  PK_INLINE Pair pair(int64_t at) const { return {vector(at), vector(at + kLanes)}; }
};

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
    const int64_t kept = width_ - turned_;
    const int64_t first_kept = a_.halves ? turned_ : 0, first_turned = a_.halves ? 0 : kept;
    int64_t token = rows.begin / heads, head = rows.begin % heads;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      if (head == 0 || row == rows.begin) read_angles(token);
      const Row from = row_of(a_.x, 2, token, head);
      prefetch(row_of(a_.x, 2, token, head + 2).data, width_ * element_bytes(from.dtype));
      read_row(head_, from, width_);
      const Scaled scaled{head_, is_weighted() ? weights_ : nullptr, norm_factor()};
      // Scaling these in place instead is up to 2.5 times slower on Zen 5, by where the stack lies.
      write_pairs(row_of(a_.out, 2, token, head, first_kept), kept,
                  [=](int64_t at) { return scaled.pair(first_kept + at); });
      for (int64_t at = first_turned; at < first_turned + turned_; at += kPairLanes) {
        store_halves(head_ + at, scaled.pair(at));
      }
      a_.halves ? rotate_halves() : rotate_neighbours();
      write_row(row_of(a_.out, 2, token, head, first_turned), head_ + first_turned, turned_);
      if (++head == heads) head = 0, ++token;
    }
  }

 private:
  bool is_weighted() const { return a_.weight.dtype != PK_ABSENT; }

  void read_weights() const {
    zero(weights_, width_ + kPairLanes);
    read_row(weights_, row_of(a_.weight, 0, 0), width_);
    for (int64_t at = 0; at < width_; ++at) weights_[at] += float(a_.weight_offset);
  }

  void read_angles(int64_t token) const {
    read_row(cos_, row_of(a_.cos, 1, token), turned_);
    read_row(sin_, row_of(a_.sin, 1, token), turned_);
    if (a_.halves) {
      for (int64_t at = 0; at < turned_ / 2; ++at) sin_[at] = -sin_[at];
      return;
    }
    for (int64_t at = 0; at < turned_; at += kPairLanes) {
      store_halves(cos_ + at, load_even_odd(cos_ + at));
      store_halves(sin_ + at, load_even_odd(sin_ + at));
    }
  }

  PK_INLINE F32 norm_factor() const {
    if (!a_.normalises) return splat(1);
    Pair squares = {};
    for (int64_t at = 0; at < width_; at += kPairLanes) {
      const auto [a, b] = load_halves(head_ + at);
      squares = {fma(a, a, squares.first), fma(b, b, squares.second)};
    }
    return splat(1 / __builtin_sqrtf(sum(squares.first + squares.second) / width_ + float(a_.eps)));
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

// Tokens times a weight that stays where it is, in any format.
//
// Tokens are staged once, as 32-bit words of one fp32, two bf16 or four int8 values. Many tokens
// lie along the lanes, and the weight's words are broadcast, so that only x and the results are
// transposed. For a few, as in decode, the inputs lie along the lanes, and each weight is used as
// it arrives from memory. A sum runs over K in one order, however the work is divided.
#pragma once

#include "../../runtime/cpu/simd/rows.h"
#include "../../runtime/cpu/work.h"
#include "../abi.h"
#include "lookahead.h"

namespace pk::PK_ISA {

constexpr int kFewTokens = kLanes / 2;
// A block of tokens and outputs. Its sums, and kDepth words of each token, share L2.
constexpr int kTokens = kLanes == 16 ? 192 : 96;
constexpr int kOutputs = 384;
constexpr int kDepth = 512;

// One weight. Pitches are in bytes.
struct Matrix {
  const char* data;
  int64_t pitch;
  const char* scales;
  int64_t scales_pitch;
  int64_t inputs;
  Row bias;  // null if there is none
};

// `weight` and `scale` are a matrix and its scales if `axis` is 0, and stacks if it is 1.
Matrix matrix_of(const pk_tensor& weight, const pk_tensor& scale, int axis, int64_t expert,
                 int64_t inputs);

// A matrix of floats, or the rows of it that `index` names.
struct Tokens {
  Row first;
  int64_t pitch;  // in elements
  const int32_t* index = nullptr;

  Row at(int64_t token, int64_t column = 0) const {
    const int64_t offset = (index ? index[token] : token) * pitch + column * first.stride;
    return {first.data + offset * element_bytes(first.dtype), first.dtype, first.stride};
  }
};

PK_INLINE Tokens tokens_of(const pk_tensor& t, int64_t first = 0) {
  return {row_of(t, 1, first), t.stride[0]};
}

// Up to kTokens staged tokens, each `pitch` words with its scale in the last vector. They lie in
// rows if they are few, or else in transposed groups of kLanes.
struct Staged {
  float* words;
  int64_t pitch;
  int count;
  bool is_few;

  int groups() const { return ceil_div(count, kLanes); }
  int64_t depth() const { return pitch - kLanes; }
  float* group(int number) const { return words + number * kLanes * pitch; }
  float scale(int token) const {
    return is_few ? words[token * pitch + depth()]
                  : group(token / kLanes)[depth() * kLanes + token % kLanes];
  }
};

// What depends on the weight's format. Sums are int32 for int8, and lack its scales.
struct Kernels {
  bool is_int8;
  int64_t word_dtype;  // whose rows are words as they lie, or PK_ABSENT
  int step;            // K is padded to a multiple of this
  int values;          // in a word
  // Writes a row of words, and returns its scale. `spare` has room for the row in fp32.
  float (*stage)(float* words, Row x, int64_t inputs, float* spare);
  // Into sums[token][kOutputs].
  void (*dots)(float* sums, const Staged&, const Matrix&, Range outputs);
  // Into sums[group][kOutputs][kLanes]. It fetches `later` near the end.
  void (*tiles)(float* sums, const Staged&, const Matrix&, Range outputs, Spans later);

  int64_t pitch(int64_t inputs) const { return round_up(inputs, step) / values + kLanes; }
};

const Kernels& kernels_for(int64_t format, const pk_tensor& x, const pk_tensor& weight,
                           const pk_tensor& scale);

// One worker's steps. Results are rounded to x's dtype wherever separate operators would round
// them.
class Product {
 public:
  Product(const Kernels& kernels, int64_t dtype, int64_t most_inputs, bool has_tiles, Arena& arena);

  void stage(const Staged& to, int group, const Tokens& x, int64_t inputs);

  // These take up to kOutputs outputs, and the gate half as many. `kept` is two places for what
  // goes into the gate.
  void write(const Tokens& out, const Staged& x, const Matrix& weight, Range outputs);
  void write_gated(const Tokens& out, const Staged& x, const Matrix& gate, const Matrix& up,
                   float limit, Range outputs, const Tokens* kept = nullptr);
  void add(const Tokens& out, const float* shares, const Staged& x, const Matrix& weight,
           Range outputs);

 private:
  void multiply(int column, const Staged& x, const Matrix& weight, Range outputs,
                const Tokens* out);
  template <class Body>
  void for_results(const Staged& x, int columns, Body body);

  const Kernels& kernels_;
  const int64_t dtype_;
  float* const spare_;
  float* const rows_;
  float* const sums_;
  float* const results_;  // [kLanes][kOutputs]
  float* const factors_;
  float* const biases_;
};

// A width of at most `most`, that cuts the outputs into equal parts for a multiple of `workers`.
PK_INLINE int64_t even_width(int64_t outputs, int64_t most, int64_t workers) {
  if (outputs == 0) return most;
  return round_up(ceil_div(outputs, round_up(ceil_div(outputs, most), workers)), 32);
}

// The tokens in each of the fewest blocks that hold them all.
PK_INLINE int64_t even_block(int64_t tokens) {
  return tokens ? round_up(ceil_div(tokens, ceil_div(tokens, kTokens)), kLanes) : kLanes;
}

}  // namespace pk::PK_ISA

// Fetching memory a few lines at a time from inside a product, so that no request waits for
// another.
#pragma once

#include "../../runtime/cpu/simd/simd.h"

namespace pk::PK_ISA {

struct Bytes {
  const char* begin;
  const char* end;
};

struct Spans {
  const Bytes* begin;
  const Bytes* end;
};

// From the start of the first cache line.
PK_INLINE Bytes lines_of(const char* from, int64_t count) {
  return {from - reinterpret_cast<uintptr_t>(from) % kCacheLine, from + count};
}

class Lookahead {
 public:
  // It is done after this many steps.
  Lookahead(Spans spans, int64_t steps) : spans_(spans) {
    int64_t lines = 0;
    for (const Bytes* span = spans.begin; span != spans.end; ++span) {
      lines += ceil_div(span->end - span->begin, kCacheLine);
    }
    rate_ = ceil_div(lines, steps);
  }

  PK_INLINE void step() {
    for (int line = 0; line < rate_; ++line, left_.begin += kCacheLine) {
      if (left_.begin >= left_.end) {
        if (spans_.begin == spans_.end) return;
        left_ = *spans_.begin++;
      }
      prefetch_line(left_.begin);
    }
  }

 private:
  Spans spans_;
  Bytes left_ = {};
  int rate_;
};

}  // namespace pk::PK_ISA

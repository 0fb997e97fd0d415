// The floating-point mode that every CPU kernel runs in.
#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace pk::cpu {

// Rounds to nearest and sets the handling of subnormals for a scope, so that results do not depend
// on the mode that a thread was left in, as by torch.set_flush_denormal.
class FloatMode {
 public:
  explicit FloatMode(bool flush) : saved_(get()) { set(flush ? kDefault | kFlush : kDefault); }
  ~FloatMode() { set(saved_); }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kDefault = 0x1f80, kFlush = 0x8040;
  static uint64_t get() { return _mm_getcsr(); }
  static void set(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
  static constexpr uint64_t kDefault = 0, kFlush = 1 << 24;
  static uint64_t get() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "prefillkit supports x86-64 and aarch64"
#endif
  uint64_t saved_;
};

}  // namespace pk::cpu

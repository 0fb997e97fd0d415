// Instructions that each lane runs alone. Each is a plain function of its operands.
#include <algorithm>
#include <cmath>
#include <limits>

#include "machine.h"

namespace emulator {
namespace {

template <class Function, class Result, class... Arguments, size_t... kIndex>
void apply(Warp& warp, const Instruction& instruction, Result (*)(Arguments...),
           std::index_sequence<kIndex...>) {
  if (instruction.operands.size() != 1 + sizeof...(Arguments)) throw Fault("unknown operands");
  const Register* inputs[] = {&warp.operand(instruction, 1 + kIndex)...};
  Register results;
  for (int lane = 0; lane < kLanes; ++lane) {
    results[lane] = to_bits(Function{}(from_bits<Arguments>((*inputs[kIndex])[lane])...));
  }
  warp.set(warp.operand(instruction, 0), results);
}

template <class Result, class... Arguments>
constexpr auto argument_indices(Result (*)(Arguments...)) {
  return std::index_sequence_for<Arguments...>{};
}

// The operation that runs a lambda in every lane, reading operands as the types that it takes.
template <class Function>
Operation per_lane(Function) {
  return {[](Warp& warp, const Instruction& instruction) {
    apply<Function>(warp, instruction, +Function{}, argument_indices(+Function{}));
  }};
}

template <class T>
void add_comparisons(Operations& ops, const std::string& type) {
  ops["setp.eq" + type] = per_lane([](T a, T b) { return a == b; });
  ops["setp.ne" + type] = per_lane([](T a, T b) { return a < b || a > b; });
  ops["setp.lt" + type] = per_lane([](T a, T b) { return a < b; });
  ops["setp.le" + type] = per_lane([](T a, T b) { return a <= b; });
  ops["setp.gt" + type] = per_lane([](T a, T b) { return a > b; });
  ops["setp.ge" + type] = per_lane([](T a, T b) { return a >= b; });
}

template <class T>
void add_ordered(Operations& ops, const std::string& type) {
  constexpr uint32_t kBits = 8 * sizeof(T);
  add_comparisons<T>(ops, type);
  ops["min" + type] = per_lane([](T a, T b) { return std::min(a, b); });
  ops["max" + type] = per_lane([](T a, T b) { return std::max(a, b); });
  ops["shr" + type] =
      per_lane([](T a, uint32_t n) { return T(__int128(a) >> std::min<uint64_t>(n, kBits)); });
  // Dividing by zero is unspecified and does not trap. Idle lanes may do it.
  ops["div" + type] = per_lane([](T a, T b) { return b ? T(__int128(a) / b) : T(-1); });
  ops["rem" + type] = per_lane([](T a, T b) { return b ? T(__int128(a) % b) : T(-1); });
  ops["cvt.u16" + type] = ops["cvt.s16" + type] = ops["cvt.u32" + type] = ops["cvt.s32" + type] =
      ops["cvt.u64" + type] = ops["cvt.s64" + type] = per_lane([](T a) { return a; });
  if constexpr (kBits < 64) {
    ops["mul.wide" + type] = per_lane([](T a, T b) { return uint64_t(a) * uint64_t(b); });
    ops["mul.hi" + type] = per_lane([](T a, T b) { return uint64_t(a) * uint64_t(b) >> kBits; });
    ops["mad.wide" + type] =
        per_lane([](T a, T b, uint64_t c) { return uint64_t(a) * uint64_t(b) + c; });
  }
  if constexpr (kBits > 16) {
    ops["bfe" + type] = per_lane([](T a, uint8_t first, uint8_t length) {
      const __int128 field = __int128(a) >> std::min<int>(first, kBits);
      const int unused = kBits - std::min<int>(length, kBits);
      return length ? T(T(uint64_t(field) << unused) >> unused) : T(0);
    });
  }
}

// The low bits of these results depend only on the low bits of the operands, so one function serves
// every width. Whoever reads a register ignores the bits above its type.
void add_wrapping(Operations& ops, const std::string& type) {
  using T = uint64_t;
  ops["add" + type] = per_lane([](T a, T b) { return a + b; });
  ops["sub" + type] = per_lane([](T a, T b) { return a - b; });
  ops["neg" + type] = per_lane([](T a) { return -a; });
  ops["mul.lo" + type] = per_lane([](T a, T b) { return a * b; });
  ops["mad.lo" + type] = per_lane([](T a, T b, T c) { return a * b + c; });
}

void add_bitwise(Operations& ops, const std::string& type) {
  using T = uint64_t;
  ops["mov" + type] = per_lane([](T a) { return a; });
  ops["selp" + type] = per_lane([](T a, T b, bool first) { return first ? a : b; });
  ops["and" + type] = per_lane([](T a, T b) { return a & b; });
  ops["or" + type] = per_lane([](T a, T b) { return a | b; });
  ops["xor" + type] = per_lane([](T a, T b) { return a ^ b; });
  ops["not" + type] = per_lane([](T a) { return ~a; });
  ops["shl" + type] = per_lane([](T a, uint32_t n) { return n < 64 ? a << n : 0; });
}

template <class Unsigned>
void add_integers(Operations& ops) {
  const std::string bits = std::to_string(8 * sizeof(Unsigned));
  add_ordered<Unsigned>(ops, ".u" + bits);
  add_ordered<std::make_signed_t<Unsigned>>(ops, ".s" + bits);
  for (const char* kind : {".u", ".s"}) add_wrapping(ops, kind + bits);
  for (const char* kind : {".u", ".s", ".b"}) add_bitwise(ops, kind + bits);
  for (const std::string name : {"setp.eq", "setp.ne", "shr"}) {
    ops[name + ".b" + bits] = ops[name + ".u" + bits];
  }
}

template <class Half>
void split(Warp& warp, const Instruction& instruction) {
  if (instruction.operands.size() != 3) throw Fault("unknown operands");
  Register halves = warp.operand(instruction, 2);
  warp.set(warp.operand(instruction, 0), halves);
  for (uint64_t& value : halves) value >>= 8 * sizeof(Half);
  warp.set(warp.operand(instruction, 1), halves);
}

uint32_t permute(uint32_t a, uint32_t b, uint32_t choices) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    const int choice = choices >> 4 * i;
    const int8_t byte = (uint64_t(b) << 32 | a) >> 8 * (choice & 7);
    result |= uint32_t(uint8_t(choice & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}

uint64_t insert(uint64_t field, uint64_t into, int first, int length) {
  if (first >= 64) return into;
  const uint64_t mask = (length < 64 ? (uint64_t{1} << length) - 1 : UINT64_MAX) << first;
  return (into & ~mask) | (field << first & mask);
}

void add_bit_fields(Operations& ops) {
  ops["mov.b32 to vector"] = {split<uint16_t>};
  ops["mov.b64 to vector"] = {split<uint32_t>};
  ops["mov.b32 from vector"] =
      per_lane([](uint16_t a, uint16_t b) { return a | uint32_t(b) << 16; });
  ops["mov.b64 from vector"] =
      per_lane([](uint32_t a, uint32_t b) { return a | uint64_t(b) << 32; });
  ops["bfi.b32"] =
      per_lane([](uint32_t a, uint32_t b, uint8_t c, uint8_t d) { return insert(a, b, c, d); });
  ops["bfi.b64"] =
      per_lane([](uint64_t a, uint64_t b, uint8_t c, uint8_t d) { return insert(a, b, c, d); });
  ops["add.s16x2"] = per_lane(
      [](uint32_t a, uint32_t b) { return uint16_t(a + b) | ((a >> 16) + (b >> 16)) << 16; });
  ops["popc.b32"] = per_lane([](uint32_t a) { return std::popcount(a); });
  ops["prmt.b32"] = per_lane([](uint32_t a, uint32_t b, uint32_t c) { return permute(a, b, c); });
  // Global addresses are the host's own.
  ops["cvta.to.global.u64"] = ops["mov.u64"];
}

float flush(float x) { return std::abs(x) < std::numeric_limits<float>::min() ? x * 0.0f : x; }

// Unlike libm's, these ignore a signalling NaN too.
float larger(float a, float b) { return a != a || b > a || (a == b && std::signbit(a)) ? b : a; }
float smaller(float a, float b) { return -larger(-a, -b); }

void add_floats(Operations& ops) {
  add_comparisons<float>(ops, ".f32");
  ops["setp.neu.f32"] = per_lane([](float a, float b) { return a != b; });
  ops["setp.nan.f32"] = per_lane([](float a, float b) { return a != a || b != b; });
  ops["mov.f32"] = ops["mov.b32"];
  ops["selp.f32"] = ops["selp.b32"];
  ops["abs.f32"] = per_lane([](float a) { return std::abs(a); });
  ops["neg.f32"] = per_lane([](float a) { return -a; });
  ops["min.f32"] = per_lane([](float a, float b) { return smaller(a, b); });
  ops["max.f32"] = per_lane([](float a, float b) { return larger(a, b); });
  ops["min.NaN.f32"] =
      per_lane([](float a, float b) { return a != a || b != b ? NAN : smaller(a, b); });
  ops["max.NaN.f32"] =
      per_lane([](float a, float b) { return a != a || b != b ? NAN : larger(a, b); });
  ops["cvt.rn.f32.s32"] = per_lane([](int32_t a) { return float(a); });
  ops["add.f32"] = ops["add.rn.f32"] = per_lane([](float a, float b) { return a + b; });
  ops["sub.f32"] = ops["sub.rn.f32"] = per_lane([](float a, float b) { return a - b; });
  ops["mul.f32"] = ops["mul.rn.f32"] = per_lane([](float a, float b) { return a * b; });
  ops["fma.rn.f32"] = per_lane([](float a, float b, float c) { return std::fma(a, b, c); });
  ops["div.rn.f32"] = per_lane([](float a, float b) { return a / b; });
  ops["rcp.rn.f32"] = per_lane([](float a) { return 1 / a; });
  // The hardware's approximations are within two units in the last place of these.
  ops["div.full.f32"] = ops["div.rn.f32"];
  ops["ex2.approx.f32"] = per_lane([](float a) { return std::exp2(a); });
  ops["rcp.approx.ftz.f32"] = per_lane([](float a) { return flush(1 / flush(a)); });
  ops["rsqrt.approx.ftz.f32"] = per_lane([](float a) { return 1 / std::sqrt(flush(a)); });
  ops["rsqrt.approx.f32"] = per_lane([](float a) { return 1 / std::sqrt(a); });
  ops["ex2.approx.ftz.f32"] = per_lane([](float a) { return flush(std::exp2(a)); });
}

uint32_t to_bf16(float x) {
  const uint32_t bits = std::bit_cast<uint32_t>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

uint32_t to_f16(float x) { return x != x ? 0x7fff : std::bit_cast<uint16_t>(_Float16(x)); }

uint32_t to_e4m3(float x) {
  if (x != x) return 0x7f;
  const float magnitude = std::min(std::abs(x), 448.0f);
  const int exponent = std::ilogb(std::max(magnitude, 0x1p-6f));
  const int eighths = std::nearbyint(std::ldexp(magnitude, 3 - exponent));
  return std::signbit(x) << 7 | ((exponent + 6) * 8 + eighths);
}

float from_e4m3(uint8_t code) {
  const int exponent = code >> 3 & 15, eighths = (code & 7) + (exponent ? 8 : 0);
  const float magnitude = std::ldexp(float(eighths), std::max(exponent, 1) - 10);
  return (code & 0x7f) == 0x7f ? NAN : code & 0x80 ? -magnitude : magnitude;
}

void add_narrow_floats(Operations& ops) {
  ops["cvt.rn.f16x2.e4m3x2"] =
      per_lane([](uint16_t a) { return to_f16(from_e4m3(a >> 8)) << 16 | to_f16(from_e4m3(a)); });
  ops["cvt.f32.f16"] = per_lane([](uint16_t a) { return from_f16(a); });
  ops["cvt.f32.bf16"] = per_lane([](uint16_t a) { return from_bf16(a); });
  ops["cvt.rn.f16.f32"] = per_lane([](float a) { return to_f16(a); });
  ops["cvt.rn.bf16.f32"] = per_lane([](float a) { return to_bf16(a); });
  // The product is exact in fp32, so this rounds twice only where the sum needs over 24 bits.
  ops["fma.rn.bf16x2"] = per_lane([](uint32_t a, uint32_t b, uint32_t c) {
    return to_bf16(std::fma(from_bf16(a >> 16), from_bf16(b >> 16), from_bf16(c >> 16))) << 16 |
           to_bf16(std::fma(from_bf16(a), from_bf16(b), from_bf16(c)));
  });
  ops["cvt.rn.f16x2.f32"] = per_lane([](float a, float b) { return to_f16(a) << 16 | to_f16(b); });
  ops["cvt.rn.bf16x2.f32"] =
      per_lane([](float a, float b) { return to_bf16(a) << 16 | to_bf16(b); });
  ops["cvt.rn.satfinite.e4m3x2.f32"] =
      per_lane([](float a, float b) { return to_e4m3(a) << 8 | to_e4m3(b); });
  ops["max.bf16x2"] = per_lane([](uint32_t a, uint32_t b) {
    return to_bf16(larger(from_bf16(a >> 16), from_bf16(b >> 16))) << 16 |
           to_bf16(larger(from_bf16(a), from_bf16(b)));
  });
}

}  // namespace

void add_arithmetic(Operations& ops) {
  add_integers<uint16_t>(ops);
  add_integers<uint32_t>(ops);
  add_integers<uint64_t>(ops);
  add_bitwise(ops, ".pred");
  add_bit_fields(ops);
  add_floats(ops);
  add_narrow_floats(ops);
}

}  // namespace emulator

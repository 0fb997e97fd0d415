#include "levels.h"

#include <cstdlib>
#include <vector>

#include "../cpu_abi.h"
#include "../entry.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace pk::amx {
bool tiles_work();
}

namespace pk::cpu {
namespace {

#ifdef __x86_64__
// Older compilers' __builtin_cpu_supports knows neither F16C nor AVX512_BF16.
struct Cpuid {
  Cpuid(unsigned leaf, unsigned subleaf) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

[[maybe_unused]] bool has_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         (Cpuid(1, 0).ecx & bit_F16C);
}

[[maybe_unused]] bool has_avx512() {
#ifdef PK_SIMULATE_AVX512
  return has_avx2();
#else
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#endif
}

[[maybe_unused]] bool has_avx512bf16() {
#ifdef PK_SIMULATE_AVX512
  return has_avx2();
#else
  return has_avx512() && (Cpuid(7, 1).eax >> 5 & 1);
#endif
}

bool chip_has_amx() { return (Cpuid(7, 0).edx >> 22 & 1) && (Cpuid(7, 0).edx >> 24 & 1); }

// Inline, so that a build without the level does not refer to its code.
inline bool has_amx() { return has_avx512bf16() && chip_has_amx() && amx::tiles_work(); }

// Whether a level has been timed to beat avx512 on this chip. Otherwise it is never the default.
bool beats_avx512(const std::string& level) {
  // No chip has timed it yet.
  if (level == "amx") return false;
  // Intel's chips with AMX run BF16 dot products at about half the rate of plain fp32 FMAs.
  return level == "avx512bf16" && !chip_has_amx();
}
#endif

[[maybe_unused]] bool has_neon() { return true; }
bool has_portable() { return true; }

// Asked only when needed, and once: CPUID is slow in a virtual machine, and the tiles' permission
// makes every signal's frame larger.
template <bool (*kHas)()>
bool once() {
  static const bool has = kHas();
  return has;
}

// Best first.
const std::vector<Level>& levels() {
  static const std::vector<Level> ranked = [] {
    std::vector<Level> all;
#define PK_ADD_LEVEL(isa, ...) \
  all.insert(all.begin(), Level{#isa, int(all.size()), once<has_##isa>});
    PK_CPU_LEVELS(PK_ADD_LEVEL, )
#ifdef __x86_64__
    const auto avx512 = std::find_if(all.begin(), all.end(), [](const Level& level) {
      return !std::strcmp(level.name, "avx512");
    });
    const auto slower = std::stable_partition(
        all.begin(), avx512, [](const Level& level) { return beats_avx512(level.name); });
    if (avx512 != all.end()) std::rotate(slower, avx512, avx512 + 1);
#endif
    return all;
  }();
  return ranked;
}

std::string names(bool only_runnable) {
  std::string joined;
  for (const Level& level : levels()) {
    if (!only_runnable || level.runs()) (joined += joined.empty() ? "" : " ") += level.name;
  }
  return joined;
}

}  // namespace

const Level& level_for(const pk_context& context) {
  static const char* const variable = std::getenv("PREFILLKIT_CPU_ISA");
  static const std::string forced = variable ? variable : "";
  const char* wanted = context.cpu_isa ? context.cpu_isa : forced.c_str();
  for (const Level& level : levels()) {
    if ((!*wanted || !std::strcmp(wanted, level.name)) && level.runs()) return level;
  }
  throw Error{PK_UNSUPPORTED, std::string(context.cpu_isa ? "cpu_isa" : "PREFILLKIT_CPU_ISA") +
                                  " is '" + wanted +
                                  "', expected a level that this machine runs: " + names(true)};
}

const Level& level_without_tiles() {
  return *std::find_if(levels().begin(), levels().end(), [](const Level& level) {
    return std::strcmp(level.name, "amx") && level.runs();
  });
}

}  // namespace pk::cpu

const char* pk_cpu_isas(int32_t runnable) {
  static const std::string built = pk::cpu::names(false);
  if (!runnable) return built.c_str();
  static const std::string running = pk::cpu::names(true);
  return running.c_str();
}

int32_t pk_cpu_isa(const pk_context* context, const char** name) {
  return pk::guarded([&] {
    pk::require(name, "name is null");
    *name = pk::cpu::level_for(pk::read_struct(context)).name;
  });
}

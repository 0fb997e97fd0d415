// AMX for a chip that lacks it. Each tile instruction raises SIGILL there, and this handler decodes
// it and runs it on tiles.h. So what is tested is the machine code that ships.
//
// CPUID and the request for Linux's permission raise nothing, so __init__.py overwrites them with
// two opcodes that do.
#include <cpuid.h>
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>

#include <atomic>

#include "tiles.h"

namespace amx_model {
namespace {

// What a test may take from the machine.
enum Lack { kNothing, kCpuidBits, kPermission, kRightSums };

Lack lack = kNothing;
std::atomic<bool> is_permitted;
std::atomic<int64_t> products, configured_threads;
thread_local Tiles tiles;
struct sigaction earlier_handler;

class Instruction {
 public:
  explicit Instruction(greg_t* registers)
      : r_(registers), at_(reinterpret_cast<const uint8_t*>(registers[REG_RIP])) {}

  // False if it is none that is modelled.
  bool run() {
    const int first = next<uint8_t>(), second = next<uint8_t>();
    if (first == 0x0f && second == 0x04) {
      cpuid();
    } else if (first == 0x0f && second == 0x0a) {
      request_permission();
    } else if (first != 0xc4 || (second & 31) != 2 || !run_vex(~second >> 5 & 7)) {
      return false;
    }
    r_[REG_RIP] = reinterpret_cast<greg_t>(at_);
    return true;
  }

 private:
  enum Prefix { kNone, k66, kF3, kF2 };

  struct Memory {
    char* address;   // without the index
    int64_t stride;  // the scaled index
  };

  template <class T>
  T next() {
    T value;
    std::memcpy(&value, at_, sizeof value);
    at_ += sizeof value;
    return value;
  }

  int64_t general(int number) const {
    static constexpr int kPlaces[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX,
                                      REG_RSP, REG_RBP, REG_RSI, REG_RDI};
    return r_[number < 8 ? kPlaces[number] : REG_R8 + number - 8];
  }

  // `rxb` holds the high bits of the three register numbers.
  Memory memory(int modrm, int rxb) {
    const int mod = modrm >> 6;
    require(mod != 3, "an operand is not in memory");
    const bool has_index = (modrm & 7) == 4;
    const int sib = has_index ? next<uint8_t>() : 0, base = (has_index ? sib : modrm) & 7;
    const int index = (sib >> 3 & 7) | (rxb & 2) << 2;
    const bool has_base = mod != 0 || base != 5;
    int64_t address = mod == 1 ? next<int8_t>() : mod == 2 || !has_base ? next<int32_t>() : 0;
    if (has_base) address += general(base | (rxb & 1) << 3);
    if (!has_base && !has_index) address += reinterpret_cast<int64_t>(at_);
    return {reinterpret_cast<char*>(address),
            has_index && index != 4 ? general(index) * (1 << (sib >> 6)) : 0};
  }

  bool run_vex(int rxb) {
    const int fields = next<uint8_t>(), opcode = next<uint8_t>(), modrm = next<uint8_t>();
    const int prefix = fields & 3, tile = (modrm >> 3 & 7) | (rxb & 4) << 1;
    if (fields & 0x84) return false;
    if (opcode == 0x49 && prefix <= k66) {
      configured_threads -= tiles.is_configured();
      if (prefix == kNone && modrm == 0xc0) {
        tiles.release();
      } else {
        const Memory at = memory(modrm, rxb);
        prefix == kNone ? tiles.load_config(at.address + at.stride)
                        : tiles.store_config(at.address + at.stride);
      }
      configured_threads += tiles.is_configured();
      return true;
    }
    if (opcode == 0x49 && prefix == kF2) {
      permitted().zero(tile);
    } else if (opcode == 0x4b && prefix != kNone) {
      const Memory at = memory(modrm, rxb);
      prefix == kF3 ? permitted().store(tile, at.address, at.stride)
                    : permitted().load(tile, at.address, at.stride);
    } else if (opcode == 0x5c && prefix == kF3) {
      if (lack == kRightSums) permitted().zero(tile);
      permitted().add_products(tile, (modrm & 7) | (rxb & 1) << 3, ~fields >> 3 & 15);
      ++products;
    } else {
      return false;
    }
    return true;
  }

  static Tiles& permitted() {
    require(is_permitted, "Linux's permission was not granted");
    return tiles;
  }

  void cpuid() {
    const unsigned leaf = r_[REG_RAX], subleaf = r_[REG_RCX];
    unsigned a, b, c, d;
    __cpuid_count(leaf, subleaf, a, b, c, d);
    const unsigned amx_bits = 1 << 22 | 1 << 24;
    if (leaf == 7 && subleaf == 0) d = lack == kCpuidBits ? d & ~amx_bits : d | amx_bits;
    r_[REG_RAX] = a, r_[REG_RBX] = b, r_[REG_RCX] = c, r_[REG_RDX] = d;
  }

  // In place of syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
  void request_permission() {
    require(r_[REG_RDI] == SYS_arch_prctl && r_[REG_RSI] == 0x1023 && r_[REG_RDX] == 18,
            "a system call is not the request for tiles");
    if (lack != kPermission) is_permitted = true;
    r_[REG_RAX] = lack == kPermission ? -1 : 0;
  }

  greg_t* const r_;
  const uint8_t* at_;
};

void on_illegal_instruction(int, siginfo_t*, void* context) {
  // Otherwise the instruction runs again, and the earlier handler gets it.
  if (!Instruction(static_cast<ucontext_t*>(context)->uc_mcontext.gregs).run()) {
    sigaction(SIGILL, &earlier_handler, nullptr);
  }
}

__attribute__((constructor)) void install() {
  struct sigaction action = {};
  action.sa_sigaction = on_illegal_instruction;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, &earlier_handler);
}

}  // namespace

extern "C" {

// On a chip whose tiles are switched on, the instructions do not trap.
bool amx_model_applies() {
  unsigned enabled, high;
  asm("xgetbv" : "=a"(enabled), "=d"(high) : "c"(0));
  return !(enabled >> 17 & 3);
}

void amx_model_lacks(Lack what) { lack = what; }
bool amx_model_swap_permission(bool permitted) { return is_permitted.exchange(permitted); }
int64_t amx_model_products() { return products; }
int64_t amx_model_configured_threads() { return configured_threads; }
}

}  // namespace amx_model

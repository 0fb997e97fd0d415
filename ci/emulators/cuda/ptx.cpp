// Reads PTX. Any directive, instruction or operand that is not known here is refused.
#include <cstring>
#include <set>
#include <string_view>
#include <utility>

#include "machine.h"

namespace emulator {
namespace {

// The only function that a kernel may call. Its first argument is the message.
void fail_assertion(Warp& warp, const Instruction& instruction) {
  const uint64_t message = warp.operand(instruction, 0)[std::countr_zero(warp.active)];
  throw Fault(std::string("device-side assertion: ") + reinterpret_cast<const char*>(message));
}

const Operations& known_operations() {
  static const Operations operations = [] {
    Operations all = {{"bra", {nullptr, Flow::kBranch}},
                      {"bra.uni", {nullptr, Flow::kBranch}},
                      {"bar.sync", {nullptr, Flow::kBarrier}},
                      {"call.uni", {fail_assertion}},
                      {"trap", {[](Warp&, const Instruction&) { throw Fault("a trap"); }}},
                      {"ret", {nullptr, Flow::kExit}}};
    add_arithmetic(all);
    add_collectives(all);
    add_transfers(all);
    add_warpgroups(all);
    // A call's parameters are held as registers, and an address is a base and an offset.
    all["st.param.b64"] = all["st.param.b32"] = {
        [](Warp& w, const Instruction& i) { w.set(w.operand(i, 0), w.operand(i, 2)); }};
    all["cvta.global.u64"] = all["mov.u64"];
    return all;
  }();
  return operations;
}

// Words, strings and single punctuation marks, without comments and debugging lines.
std::vector<std::string> tokenise(std::string_view text) {
  const auto word_length = [&] {
    size_t n = 0;
    while (n < text.size() &&
           (std::isalnum(text[n]) || std::strchr("_.$%-", text[n]) || text.substr(n, 2) == "::")) {
      n += text[n] == ':' ? 2 : 1;
    }
    return std::max<size_t>(n, 1);
  };
  std::vector<std::string> tokens;
  while (!text.empty()) {
    const size_t length = text[0] == '"' ? text.find('"', 1) + 1 : word_length();
    const std::string_view token = text.substr(0, length);
    if (text.starts_with("//") || token == ".loc" || token == ".file") {
      text.remove_prefix(std::min(text.find('\n'), text.size()));
      continue;
    }
    if (!std::isspace(text[0])) tokens.emplace_back(token);
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return tokens;
}

class Parser {
 public:
  explicit Parser(const std::string& text) : tokens_(tokenise(text)) {}

  std::vector<Kernel> module() {
    std::vector<Kernel> kernels;
    while (at_ < tokens_.size()) {
      if (accept(".version") || accept(".target") || accept(".address_size")) {
        take();
      } else if (accept(".extern")) {
        if (accept(".func")) {
          expect("__assertfail");
          while (take() != ")") continue;
        } else {
          expect(".shared");
          dynamic_shared_.insert(variable().name);
        }
        expect(";");
      } else if (accept(".global")) {
        string_constant();
      } else if (accept(".section")) {
        while (take() != "}") continue;
      } else if (!accept(".visible")) {
        expect(".entry");
        kernels.push_back(entry());
      }
    }
    return kernels;
  }

 private:
  struct Variable {
    std::string name;
    size_t size = 0, alignment = 1;

    // Appends the variable to a space that is `used` bytes long, and returns its offset.
    size_t place(size_t& used) const {
      const size_t offset = (used + alignment - 1) / alignment * alignment;
      used = offset + size;
      return offset;
    }
  };

  const std::string& peek() const {
    if (at_ == tokens_.size()) throw Fault("the PTX ends early");
    return tokens_[at_];
  }
  std::string take() { return peek(), tokens_[at_++]; }
  bool accept(const char* token) { return peek() == token && ++at_; }
  void expect(const char* token) {
    if (!accept(token)) throw Fault("unknown PTX: " + peek() + " where " + token + " should be");
  }

  Variable variable() {
    Variable v;
    while (peek()[0] == '.') {
      const std::string word = take();
      if (word == ".align") {
        v.alignment = std::max<size_t>(v.alignment, std::stoul(take()));
      } else if (word != ".ptr" && word != ".global") {
        v.size = std::stoul(word.substr(2)) / 8;
        v.alignment = std::max(v.alignment, v.size);
      }
    }
    v.name = take();
    if (accept("[") && !accept("]")) {
      v.size *= std::stoul(take());
      expect("]");
    }
    return v;
  }

  // For an assertion's message. It is outside every allocation, so no kernel can read it.
  void string_constant() {
    static std::set<std::string> kept;
    const std::string name = variable().name;
    std::string text;
    for (expect("="), expect("{"); !accept("}"); accept(",")) text += char(std::stoi(take()));
    expect(";");
    strings_[name] = kept.insert(text).first->c_str();
  }

  Kernel entry() {
    kernel_ = {take()};
    registers_ = {{"%tid.x", kThreadIndex},
                  {"%ctaid.x", kBlockIndex},
                  {"%ntid.x", kBlockThreads},
                  {"%nctaid.x", kGridBlocks}};
    declared_ = {};
    labels_ = {};
    jumps_ = {};
    for (expect("("); !accept(")"); accept(",")) {
      expect(".param");
      const Variable v = variable();
      kernel_.parameters.push_back({v.place(kernel_.parameter_bytes), v.size});
      registers_[v.name] = constant(kernel_.parameters.back().offset);
    }
    while (!accept("{")) {
      if (accept(".maxntid") || accept(".reqntid")) {
        kernel_.most_threads = std::stoul(take());
        while (accept(",")) kernel_.most_threads *= std::stoul(take());
      } else {
        if (!accept(".maxnreg")) expect(".minnctapersm");
        take();
      }
    }
    for (int depth = 1; depth > 0;) {
      if (accept("{")) {
        ++depth;
      } else if (accept("}")) {
        --depth;
      } else {
        statement();
      }
    }
    for (const auto& [position, label] : jumps_) kernel_.code[position].target = labels_.at(label);
    return std::move(kernel_);
  }

  void statement() {
    if (tokens_.at(at_ + 1) == ":") {
      labels_[take()] = kernel_.code.size();
      return expect(":");
    }
    if (accept(".reg")) {
      take();
      do declared_.insert(take());
      while (accept(","));
      if (accept("<")) take(), expect(">");
    } else if (accept(".shared")) {
      const Variable v = variable();
      registers_[v.name] = constant(v.place(kernel_.static_shared_bytes));
    } else if (accept(".param")) {
      registers_[variable().name] = kernel_.registers++;
    } else if (accept(".pragma")) {
      take();
    } else {
      kernel_.code.push_back(instruction());
    }
    expect(";");
  }

  Instruction instruction() {
    Instruction result;
    for (size_t i = at_; tokens_.at(i) != ";"; ++i) result.text += tokens_[i] + " ";
    if (accept("@")) {
      result.guard_wanted = !accept("!");
      result.guard = operand();
    }
    std::string opcode = take();
    if (opcode.starts_with("mov.") && result.text.find('{') != std::string::npos) {
      opcode += peek() == "{" ? " to vector" : " from vector";
    }
    const auto known = known_operations().find(opcode);
    if (known == known_operations().end()) throw Fault("unknown instruction: " + result.text);
    result.operation = known->second;

    if (result.operation.flow == Flow::kBranch) jumps_[kernel_.code.size()] = take();
    if (result.operation.flow == Flow::kBarrier) return expect("0"), result;
    if (opcode == "call.uni") expect("__assertfail"), expect(","), expect("(");
    while (peek() != ";") {
      if (accept("[")) {
        result.operands.push_back(operand());
        result.operands.push_back(accept("+") ? operand() : constant(0));
        expect("]");
      } else if (opcode.starts_with("shfl.") && accept("|")) {
        // Whether the source lane was in range. It goes last, so the others keep their places.
        second_result_ = operand();
      } else if (!accept(",") && !accept("{") && !accept("}") && !accept(")")) {
        result.operands.push_back(operand());
      }
    }
    if (second_result_ >= 0) result.operands.push_back(std::exchange(second_result_, -1));
    return result;
  }

  int operand() {
    const std::string word = take();
    if (const auto known = registers_.find(word); known != registers_.end()) return known->second;
    if (dynamic_shared_.contains(word)) return constant(kDynamicSharedBase);
    if (strings_.contains(word)) return constant(reinterpret_cast<uint64_t>(strings_[word]));
    if (word.starts_with("0f")) return constant(std::stoull(word.substr(2), nullptr, 16));
    if (std::isdigit(word[0]) || word[0] == '-') {
      size_t used = 0;
      const uint64_t value = std::stoull(word, &used, 0);
      if (used == word.size() || word.substr(used) == "U") return constant(value);
    }
    const std::string family = word.substr(0, word.find_last_not_of("0123456789") + 1);
    if (word != "_" && !declared_.contains(family)) throw Fault("unknown operand: " + word);
    return registers_[word] = kernel_.registers++;
  }

  int constant(uint64_t value) {
    const auto [place, is_new] = kernel_.constants.try_emplace(value, kernel_.registers);
    kernel_.registers += is_new;
    return place->second;
  }

  std::vector<std::string> tokens_;
  size_t at_ = 0;
  std::set<std::string> dynamic_shared_;
  std::map<std::string, const char*> strings_;

  // Of the kernel that is being read.
  Kernel kernel_;
  std::set<std::string> declared_;
  std::unordered_map<std::string, int> registers_, labels_;
  std::map<int, std::string> jumps_;
  int second_result_ = -1;
};

}  // namespace

std::vector<Kernel> parse_ptx(const std::string& text) { return Parser(text).module(); }

}  // namespace emulator

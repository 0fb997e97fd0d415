// The checks on calls of the Linear layers and the experts.
#pragma once

#include "../runtime/entry.h"
#include "abi.h"

namespace pk {

inline int64_t blocks_in(int64_t size, int64_t block) { return size / block + (size % block > 0); }

// Checks each weight of one call: a matrix, or with `experts` a stack of them.
struct WeightCheck {
  int64_t format;
  const pk_tensor& first;
  const pk_tensor& first_scale;
  int64_t experts = -1;

  void operator()(const pk_tensor& weight, const pk_tensor& scale, int64_t outputs,
                  int64_t inputs) const {
    require(inputs >= 0 && inputs <= 1 << 24, "K must be at most 2^24");
    require(weight.dtype == first.dtype && scale.dtype == first_scale.dtype,
            "the weights of a call must have one dtype, and so must their scales");
    const Kind scales = scale.dtype == PK_FLOAT32 ? Kind::kFloat : Kind::kBytes;
    if (format == PK_WEIGHT_FLOAT) {
      require_rows("weight", weight, Kind::kFloat, outputs, inputs);
      require(!present(scale), "a float weight takes no scale");
    } else if (format == PK_WEIGHT_INT8) {
      require(inputs <= 1 << 17, "K must be at most 2^17 for int8, or a sum could overflow");
      require_rows("weight", weight, Kind::kBytes, outputs, blocks_in(inputs, 64) * 64);
      require(scale.dtype == PK_FLOAT32, "the scales of int8 weights must be fp32");
      if (experts < 0) require_tensor("scale", scale, scales, {outputs});
      if (experts >= 0) require_tensor("scale", scale, scales, {experts, outputs});
      require(is_dense(scale, experts < 0 ? 1 : 2, 1), "scale must have unit stride");
    } else if (format == PK_WEIGHT_FP8) {
      require_rows("weight", weight, Kind::kBytes, outputs, inputs);
      require_rows("scale", scale, scales, blocks_in(outputs, 128), blocks_in(inputs, 128));
    } else {
      require(format == PK_WEIGHT_FP4, "format must be a pk_weight_format");
      require(inputs % 2 == 0, "K must be even for FP4");
      require_rows("weight", weight, Kind::kBytes, outputs, inputs / 2);
      require_rows("scale", scale, scales, outputs, blocks_in(inputs, 32));
    }
  }

  void require_rows(const char* name, const pk_tensor& t, Kind kind, int64_t rows,
                    int64_t columns) const {
    if (experts < 0) require_tensor(name, t, kind, {rows, columns});
    if (experts >= 0) require_tensor(name, t, kind, {experts, rows, columns});
    require(is_dense(t, experts < 0 ? 2 : 3, 1), "weight and scale must have unit stride along K");
  }
};

inline pk_linear_args validated(const pk_linear_args* given) {
  const pk_linear_args a = read_struct(given);
  require_tensor("x", a.x, Kind::kFloat, {kAnySize, kAnySize});
  const auto check = [&](const pk_tensor& weight, const pk_tensor& scale, const pk_tensor& bias,
                         const pk_tensor& out) {
    WeightCheck{a.format, a.weight, a.scale}(weight, scale, weight.shape[0], a.x.shape[1]);
    require_optional("bias", bias, Kind::kFloat, {weight.shape[0]});
    require_tensor("out", out, Kind::kFloat, {a.x.shape[0], weight.shape[0]});
  };
  check(a.weight, a.scale, a.bias, a.out);
  if (a.is_gated || present(a.weight1)) {
    check(a.weight1, a.scale1, a.bias1, a.is_gated ? a.out : a.out1);
  }
  if (present(a.weight2)) check(a.weight2, a.scale2, a.bias2, a.out2);
  if (present(a.weight3)) check(a.weight3, a.scale3, a.bias3, a.out3);
  require(!a.is_gated || a.limit >= 0, "limit must be 0 or more");
  return a;
}

inline pk_routed_experts_args validated(const pk_routed_experts_args* given) {
  const pk_routed_experts_args a = read_struct(given);
  require_tensor("x", a.x, Kind::kFloat, {kAnySize, kAnySize});
  const int64_t tokens = a.x.shape[0], hidden = a.x.shape[1];
  const int64_t experts = a.gate.shape[0], width = a.gate.shape[1];
  require_tensor("choices", a.choices, Kind::kIndex, {tokens, kAnySize});
  require_tensor("shares", a.shares, Kind::kFloat, {tokens, a.choices.shape[1]});
  require(experts >= 0 && experts <= 1 << 24 && elements_of(a.choices, 2) <= 1 << 30,
          "there must be at most 2^24 experts, and 2^30 choices");
  const WeightCheck check{a.format, a.gate, a.gate_scale, experts};
  check(a.gate, a.gate_scale, width, hidden);
  check(a.up, a.up_scale, width, hidden);
  check(a.down, a.down_scale, hidden, width);
  require_tensor("out", a.out, Kind::kFloat, {tokens, hidden});
  require(a.out.dtype == PK_FLOAT32 && is_dense(a.out, 2, 1), "out must be fp32, with dense rows");
  require_optional("kept", a.kept, Kind::kFloat, {elements_of(a.choices, 2), 2 * width});
  require(!present(a.kept) || a.kept.dtype == a.x.dtype, "kept must have x's dtype");
  require(a.limit >= 0, "limit must be 0 or more");
  return a;
}

inline pk_round_rows_args validated(const pk_round_rows_args* given) {
  const pk_round_rows_args a = read_struct(given);
  require_tensor("x", a.x, Kind::kFloat, {kAnySize, kAnySize});
  require(a.x.shape[1] <= 1 << 24, "K must be at most 2^24");
  require_tensor("codes", a.codes, Kind::kBytes, {a.x.shape[0], blocks_in(a.x.shape[1], 64) * 64});
  require_tensor("scales", a.scales, Kind::kFloat, {a.x.shape[0]});
  require(a.scales.dtype == PK_FLOAT32 && is_dense(a.scales, 1, 1) && is_dense(a.codes, 2, 2),
          "scales must be fp32, and both results dense");
  return a;
}

}  // namespace pk

// bisheng's bfloat16_t. On a host without <stdfloat>, PTO would quietly make it fp16.
#pragma once

#include <cstdint>
#include <cstring>

struct bfloat16_t {
  uint16_t bits;

  bfloat16_t() = default;

  bfloat16_t(float value) {
    uint32_t wide;
    std::memcpy(&wide, &value, sizeof wide);
    const uint32_t to_nearest_even = 0x7fff + (wide >> 16 & 1);
    bits = value != value ? 0x7fff : (wide + to_nearest_even) >> 16;
  }

  operator float() const {
    const uint32_t wide = uint32_t{bits} << 16;
    float value;
    std::memcpy(&value, &wide, sizeof value);
    return value;
  }
};

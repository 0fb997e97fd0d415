// The instruction set levels in this library, and which of them the machine runs.
#pragma once

#include "cpu_kernel.h"

namespace pk {

struct Level {
  const char* name;
  bool runnable;
  const Kernel<pk_conv1d_qkv_args>* conv1d_qkv;
  const Kernel<pk_gated_delta_args>* gated_delta_chunk;
  const Kernel<pk_gated_delta_args>* gated_delta_update;
  const Kernel<pk_gated_norm_args>* gated_norm;
  const Kernel<pk_transpose_quant_args>* transpose_quant;
};

// The level that the context names, or else PREFILLKIT_CPU_ISA's, or else the best that runs.
const Level& level_for(const pk_context& context);

}  // namespace pk

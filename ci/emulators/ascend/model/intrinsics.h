// The intrinsics of bisheng that the model route has. Each refuses arguments that it does not
// model.
#pragma once

#include <cstdint>

#include "../bfloat16.h"
#include "../machine.h"

using half = _Float16;

enum pipe_t { PIPE_S, PIPE_V, PIPE_M, PIPE_MTE1, PIPE_MTE2, PIPE_MTE3, PIPE_FIX, PIPE_ALL };
enum event_t : int { EVENT_ID0 };
enum { SINGLE_CACHE_LINE, ENTIRE_DATA_CACHE, DSB_DDR };
// The modes after the first three only need to exist.
// clang-format off
enum QuantMode_t {
  NoQuant = 0, F322F16 = 1, F322BF16 = 16,
  DEQF16, QF322B8_PRE, QF322BF16_PRE, QF322F16_PRE, REQ8, SHIFTS322S16,
  VDEQF16, VQF322B8_PRE, VREQ8, VSHIFTS322S16
};
// clang-format on

namespace pto {
enum class ReluPreMode : uint8_t;
}

// ordering.cpp
inline int64_t get_block_idx() { return emulator::here().block; }
inline int64_t get_subblockid() { return emulator::here().core == 2; }
inline int64_t get_subblockdim() { return emulator::vectors_per_block; }
inline void set_ffts_base_addr(uint64_t address) { emulator::set_ffts_address(address); }
void set_flag(pipe_t from, pipe_t to, event_t event);
void wait_flag(pipe_t from, pipe_t to, event_t event);
void pipe_barrier(pipe_t pipe);
void ffts_cross_core_sync(pipe_t pipe, uint64_t message);
void wait_flag_dev(int flag);
void dcci(void* address, int lines);
inline void dsb(int) {}
inline void trap() { emulator::fail(emulator::kTrapped); }

// vector.cpp. After the operands come the number of repeats, each operand's stride from one 32-byte
// block to the next, and each operand's stride from one repeat to the next.
void set_mask_norm();
void set_mask_count();
void set_vector_mask(uint64_t high, uint64_t low);
uint64_t get_ctrl();
void set_ctrl(uint64_t bits);
inline uint64_t sbitset0(uint64_t bits, int bit) { return bits & ~(uint64_t{1} << bit); }
inline uint64_t sbitset1(uint64_t bits, int bit) { return bits | uint64_t{1} << bit; }

using BinaryFloat = void(float*, float*, float*, int, int, int, int, int, int, int);
template <class T>
using WithScalar = void(T*, T*, T, int, int, int, int, int);
template <class To, class From = To>
using Unary = void(To*, From*, int, int, int, int, int);

BinaryFloat vadd, vsub, vmul, vdiv;
void vmul(int16_t*, int16_t*, int16_t*, int, int, int, int, int, int, int);
WithScalar<float> vadds, vmuls, vmaxs;
WithScalar<int32_t> vadds, vmuls;
Unary<float> vexp, vln, vsqrt;
Unary<float, half> vconv_f162f32;
Unary<float, bfloat16_t> vconv_bf162f32;
Unary<half, float> vconv_f322f16r;
Unary<bfloat16_t, float> vconv_f322bf16r;
void vector_dup(float*, float, int, int, int, int, int);
void vector_dup(int16_t*, int16_t, int, int, int, int, int);
void vcadd(float* dst, float* src, int repeats, int dst_step, int src_block, int src_repeat,
           bool accumulate);
void vbrcb(uint32_t* dst, uint32_t* src, int dst_block, int dst_repeat, int repeats);
void vgather(uint32_t* dst, uint32_t* offsets, uintptr_t base, int dst_repeat, int repeats);
void copy_ubuf_to_ubuf(void* dst, void* src, int, int bursts, int blocks, int src_gap, int dst_gap);

namespace emulator {
float scalar_read(float* src);
void scalar_write(int32_t* dst, int32_t value);
}  // namespace emulator

// transfer.cpp
using AlignedCopy = void(void* dst, void* src, int, int bursts, uint32_t bytes, int left_pad,
                         int right_pad, uint32_t src_gap, uint32_t dst_gap);
AlignedCopy copy_gm_to_ubuf_align_b16, copy_gm_to_ubuf_align_b32;
AlignedCopy copy_ubuf_to_gm_align_b16, copy_ubuf_to_gm_align_b32;
void copy_gm_to_cbuf_multi_nd2nz_b16(void* dst, void* src, int, int matrices, int rows, int columns,
                                     int, int src_stride, int dst_rows, int dst_row_step, int);

// global.cpp
void set_atomic_none();

// cube.cpp. Only unpadded images are modelled, so the padding's value plays no part.
inline void set_padding(uint64_t) {}
void set_l1_3d_size(uint64_t boundary);
void set_fmatrix(uint64_t shape);
void set_fmatrix_b(uint64_t shape);
using ImageToColumns = void(half* dst, half* src, int columns, int rows, int first_column,
                            int first_row, int, int, int, int, int, int, bool, bool, bool transpose,
                            bool uses_fmatrix_b, int channels);
ImageToColumns img2colv2_cbuf_to_ca, img2colv2_cbuf_to_cb;
void load_cbuf_to_cb(half* dst, half* src, int first, int fractals, int src_step, int dst_gap, int,
                     bool transpose, int backwards);
template <class T>
void mad(float* c, T* a, T* b, int m, int k, int n, int unit_flag, bool, bool bias, bool assign);
template <class T>
void copy_matrix_cc_to_cbuf(T* dst, float* src, int, int columns, int rows, int dst_rows,
                            int src_rows, int unit_flag, QuantMode_t rounding,
                            pto::ReluPreMode relu, bool split_channels, bool to_rows);
void set_nd_para(uint64_t matrices);
template <class T>
void copy_matrix_cc_to_gm(T* dst, float* src, uint64_t shape, uint64_t options);

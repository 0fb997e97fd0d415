// Transposing FP8 quantisation on the CPU.
//
// A band is one block of 128 tokens by one cache line of columns. It is copied to L1, where x's row
// stride cannot alias; its maxima give the scales; four tokens' codes are packed into each 32-bit
// word; and the words are transposed. Arithmetic and memory cost about the same, so they overlap:
// each step of encoding a band also copies four rows of the next band, writes one column of the
// last, and asks for four lines of the next task.
#include "../../runtime/cpu/simd/rows.h"
#include "../../runtime/cpu/work.h"
#include "../abi.h"
#include "e4m3.h"

namespace pk::PK_ISA {
namespace {

constexpr int kBlock = PK_QUANT_BLOCK;
constexpr int kBandColumns = kCacheLine / sizeof(Bf16);
constexpr int kBandVectors = kBandColumns / kPairLanes;
constexpr int kSteps = kBlock / 4;
static_assert(kSteps == kBandColumns, "each step writes one column");
// A task is this many bands side by side. 512 bytes of a row stream well; 1 KiB is no faster.
constexpr int64_t kTaskBands = 8;
// A larger output would leave the cache before it is used, so it is written around the cache.
constexpr int64_t kStreamAboveBytes = 4 << 20;

// Where some columns of a block are read and written: a task, or a band. None remain at the end.
struct Columns {
  const Bf16* x;
  int64_t count;
  char* out;
  int64_t out_pitch;
  float* scales;
};

struct Band : Columns {
  const Bf16* ahead;  // the rows of the next task to ask for during this band
};

struct alignas(kCacheLine) Buffers {
  U32 rows[2][kBandVectors][kBlock];             // this band and the next
  float words[kBandVectors][2][kSteps][kLanes];  // [.][even, odd][four tokens][column]
  float columns[kBandColumns][kSteps];           // the last band's codes
};

class QuantJob {
 public:
  QuantJob(const pk_transpose_quant_args& args, Arena& arena)
      : a_(args),
        columns_(args.x.shape[1]),
        tasks_per_block_(ceil_div(columns_, kTaskBands * kBandColumns)),
        tasks_(args.x.shape[0] / kBlock * tasks_per_block_),
        buffers_(arena.take<Buffers>()) {}

  // About 10 us of work for each.
  int64_t most_workers() const { return min(tasks_, a_.x.shape[0] * columns_ >> 15); }

  void run(const Worker& worker) {
    // Each worker starts on the task of its own number, so that all have one in a small call.
    next_task_ = task_at(worker.index);
    Band last{}, band = next_band(worker);
    for (int step = 0; step < kSteps; ++step)
      copy_rows(buffers_->rows[0], band, a_.x.stride[0], step);
    for (int side = 0; band.count; side ^= 1) {
      const Band next = next_band(worker);
      Pair multipliers[kBandVectors];
      if (find_scales(multipliers, band, side)) {
        encode_band<true>(multipliers, side, last, band.ahead, next);
      } else {
        encode_band<false>(multipliers, side, last, band.ahead, next);
      }
      last = band;
      band = next;
    }
    for (int step = 0; step < kSteps; ++step) write_column(*buffers_, last, streams(last), step);
    finish_streaming();
  }

 private:
  // Tasks come in rising order, so the search for their expert resumes where it stopped.
  Columns task_at(int64_t index) {
    if (index >= tasks_) return {};
    const int64_t row = index / tasks_per_block_ * kBlock;
    const int64_t column = index % tasks_per_block_ * kTaskBands * kBandColumns;
    while (row >= expert_row_ + a_.tokens_per_expert[expert_]) {
      expert_row_ += a_.tokens_per_expert[expert_++];
    }
    const int64_t tokens = a_.tokens_per_expert[expert_], token = row - expert_row_;
    return {reinterpret_cast<const Bf16*>(row_of(a_.x, 1, row, column).data),
            min(kTaskBands * kBandColumns, columns_ - column),
            static_cast<char*>(a_.outs[expert_]) + column * tokens + token, tokens,
            static_cast<float*>(a_.scales[expert_]) + token / kBlock * columns_ + column};
  }

  Band next_band(const Worker& worker) {
    if (band_ * kBandColumns >= task_.count) {
      task_ = next_task_;
      if (!task_.count) return {};
      next_task_ = task_at(worker.count + claim_task(worker));
      band_ = 0;
    }
    const int64_t first = band_ * kBandColumns, ahead_row = band_++ * (kBlock / kTaskBands);
    return {{task_.x + first, min<int64_t>(kBandColumns, task_.count - first),
             task_.out + first * task_.out_pitch, task_.out_pitch, task_.scales + first},
            (next_task_.count ? next_task_ : task_).x + ahead_row * a_.x.stride[0]};
  }

  // Writes the band's scales, and returns whether all its values are finite.
  bool find_scales(Pair (&multipliers)[kBandVectors], const Band& band, int side) const {
    bool finite = true;
    float scales[kBandColumns];
    for (int v = 0; v < kBandVectors; ++v) {
      I16 largest = largest_magnitudes<false>(buffers_->rows[side][v], kBlock);
      if (!all_finite(largest)) {
        finite = false;
        largest = largest_magnitudes<true>(buffers_->rows[side][v], kBlock);
      }
      const Pair maxima = unpack_bf16(U32(largest));
      multipliers[v] = {multiplier_for(maxima.first, a_.pow_2_scales),
                        multiplier_for(maxima.second, a_.pow_2_scales)};
      store_even_odd(scales + v * kPairLanes,
                     {1 / multipliers[v].first, 1 / multipliers[v].second});
    }
    write_row({reinterpret_cast<char*>(band.scales), PK_FLOAT32, 1}, scales, band.count);
    return finite;
  }

  template <bool kFinite>
  void encode_band(const Pair (&multipliers)[kBandVectors], int side, const Columns last,
                   const Bf16* ahead, const Columns next) const {
    Buffers& b = *buffers_;
    const int64_t pitch = a_.x.stride[0];
    const bool streaming = streams(last);
    for (int step = 0; step < kSteps; ++step) {
      copy_rows(b.rows[side ^ 1], next, pitch, step);
      PK_UNROLL for (int v = 0; v < kBandVectors; ++v) {
        const uint64_t line = 4 * step + v * (4 / kBandVectors);
        prefetch(ahead + line / kTaskBands * pitch + line % kTaskBands * kBandColumns,
                 4 / kBandVectors * kCacheLine);
        const U32* rows = &b.rows[side][v][4 * step];
        const U32 first = encode_two_rows<kFinite>(rows[0], rows[1], multipliers[v]);
        const U32 second = encode_two_rows<kFinite>(rows[2], rows[3], multipliers[v]);
        store(b.words[v][0][step], low_halves(first, second));
        store(b.words[v][1][step], high_halves(first, second));
      }
      write_column(b, last, streaming, step);
    }
    for (int half = 0; half < 2 * kBandVectors; ++half) {
      const int v = half / 2, odd = half % 2;
      for (int step = 0; step < kSteps; step += kLanes) {
        transpose_square(&b.columns[v * kPairLanes + odd][step], 2 * kSteps, b.words[v][odd][step],
                         kLanes);
      }
    }
  }

  static PK_INLINE void copy_rows(U32 (*to)[kBlock], const Columns& band, int64_t pitch, int step) {
    if (band.count < kBandColumns) return copy_partial_rows(to, band, pitch, step);
    PK_UNROLL for (int i = 0; i < 4; ++i) {
      PK_UNROLL for (int v = 0; v < kBandVectors; ++v) {
        to[v][4 * step + i] = load<U32>(band.x + (4 * step + i) * pitch + v * kPairLanes);
      }
    }
  }

  __attribute__((noinline, cold)) static void copy_partial_rows(U32 (*to)[kBlock], Columns band,
                                                                int64_t pitch, int step) {
    for (int row = 4 * step; band.count && row < 4 * step + 4; ++row) {
      U32 padded[kBandVectors] = {};
      __builtin_memcpy(padded, band.x + row * pitch, band.count * sizeof(Bf16));
      for (int v = 0; v < kBandVectors; ++v) to[v][row] = padded[v];
    }
  }

  bool streams(const Columns& band) const {
    return a_.x.shape[0] * columns_ > kStreamAboveBytes &&
           reinterpret_cast<uintptr_t>(band.out) % kCacheLine == 0;
  }

  static PK_INLINE void write_column(const Buffers& b, const Columns& band, bool streaming,
                                     int column) {
    if (column >= band.count) return;
    char* to = band.out + column * band.out_pitch;
    PK_UNROLL for (int word = 0; word < kSteps; word += kLanes) {
      const F32 codes = load(&b.columns[column][word]);
      streaming ? stream(to + 4 * word, codes) : store(to + 4 * word, codes);
    }
  }

  const pk_transpose_quant_args& a_;
  const int64_t columns_;
  const int64_t tasks_per_block_;
  const int64_t tasks_;
  Buffers* const buffers_;
  Columns task_ = {};
  Columns next_task_ = {};
  int64_t band_ = 0;  // the next one of task_
  int64_t expert_ = 0;
  int64_t expert_row_ = 0;
};

}  // namespace

extern const Kernel<pk_transpose_quant_args> kTransposeQuant =
    kernel_of<QuantJob, pk_transpose_quant_args>(false);

}  // namespace pk::PK_ISA

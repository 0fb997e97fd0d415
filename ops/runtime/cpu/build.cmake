# The CPU library: the entry points at the baseline, and the kernels once for each level.
include(CheckCXXCompilerFlag)
include(CheckCXXSourceCompiles)

set(PREFILLKIT_SIMULATED_AVX512 "" CACHE STRING
  "For tests: include folders whose immintrin.h models AVX-512 on an AVX2 machine")

file(GLOB entries CONFIGURE_DEPENDS ops/*/cpu/entry.cpp)
file(GLOB kernels CONFIGURE_DEPENDS ops/*/cpu/*.cpp)
# Only operators that use the tiles have one of these.
file(GLOB tile_kernels CONFIGURE_DEPENDS ops/*/cpu/amx.cpp)
set(runtime ${CMAKE_CURRENT_LIST_DIR}/levels.cpp)
list(REMOVE_ITEM kernels ${entries} ${tile_kernels} ${runtime})

prefillkit_library(cpu ${runtime} ${entries})
target_compile_options(prefillkit_cpu PRIVATE -Wall -Wextra)
target_include_directories(prefillkit_cpu PRIVATE ${PROJECT_BINARY_DIR}/generated)
file(GENERATE OUTPUT generated/built_levels.h CONTENT
  "#define PK_CPU_LEVELS(X, ...) $<TARGET_PROPERTY:prefillkit_cpu,PREFILLKIT_LEVELS>\n")

# Each level is better than the ones before it.
function(prefillkit_cpu_level level)
  add_library(${level} OBJECT ${kernels})
  target_compile_definitions(${level} PRIVATE PK_ISA=${level} PK_ISA_${level})
  # Only an explicit fma fuses, so the source alone decides how results round.
  target_compile_options(${level} PRIVATE
    -Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno -fno-strict-aliasing ${ARGN})
  target_sources(prefillkit_cpu PRIVATE $<TARGET_OBJECTS:${level}>)
  set_property(TARGET prefillkit_cpu APPEND_STRING PROPERTY PREFILLKIT_LEVELS
    " X(${level}, __VA_ARGS__)")
endfunction()

prefillkit_cpu_level(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  prefillkit_cpu_level(neon)
  return()
endif()

# Some compilers' generic tuning splits each unaligned 256-bit access in two.
set(avx2_flags -mavx2 -mfma -mf16c -mtune=skylake)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
set(bf16_flags ${avx512_flags} -mavx512bf16)
prefillkit_cpu_level(avx2 ${avx2_flags})
if(PREFILLKIT_SIMULATED_AVX512)
  target_compile_definitions(prefillkit_cpu PRIVATE PK_SIMULATE_AVX512)
  list(TRANSFORM PREFILLKIT_SIMULATED_AVX512 PREPEND -isystem OUTPUT_VARIABLE models)
  set(avx512_flags ${avx2_flags} ${models})
  set(bf16_flags ${avx512_flags})
endif()
prefillkit_cpu_level(avx512 ${avx512_flags})

check_cxx_compiler_flag(-mavx512bf16 PREFILLKIT_COMPILER_HAS_BF16)
if(NOT PREFILLKIT_COMPILER_HAS_BF16)
  message(WARNING "This compiler cannot build the avx512bf16 level; use GCC 10+ or Clang 9+")
  return()
endif()
prefillkit_cpu_level(avx512bf16 ${bf16_flags})

# A whole program, since the assembler may be older than the compiler.
set(CMAKE_REQUIRED_FLAGS "-mamx-tile -mamx-bf16")
check_cxx_source_compiles("#include <immintrin.h>
  int main() { _tile_dpbf16ps(0, 1, 2); }" PREFILLKIT_COMPILER_HAS_AMX)
unset(CMAKE_REQUIRED_FLAGS)
if(NOT PREFILLKIT_COMPILER_HAS_AMX)
  message(STATUS "This compiler cannot build the amx level; use GCC 11+ or Clang 12+")
  return()
endif()
set(kernels ${tile_kernels})
prefillkit_cpu_level(amx ${bf16_flags} -mamx-tile -mamx-bf16)
# Its vectors are those of that level.
target_compile_definitions(amx PRIVATE PK_ISA_avx512bf16)

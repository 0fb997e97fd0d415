cmake_minimum_required(VERSION 3.24)
project(prefillkit LANGUAGES CXX)

set(PREFILLKIT_BACKEND cpu CACHE STRING "The library to build: cpu, cuda or ascend")
set(PREFILLKIT_INSTALL_DIR prefillkit/ops/runtime CACHE STRING "Where the library is installed")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# Defines libprefillkit_<backend>.so from these sources. It exports the C ABI and nothing else.
function(prefillkit_library backend)
  set(target prefillkit_${backend})
  add_library(${target} SHARED ops/runtime/entry.cpp ${ARGN})
  target_compile_definitions(${target} PRIVATE PK_BACKEND_NAME="${backend}")
  target_link_options(${target} PRIVATE
    "LINKER:--version-script=${PROJECT_SOURCE_DIR}/ops/runtime/exports.map")
  install(TARGETS ${target} LIBRARY DESTINATION ${PREFILLKIT_INSTALL_DIR})
  # For published wheels. conda's GCC adds an RPATH that CMake does not know of, and would keep.
  if(PREFILLKIT_REMOVE_RPATH)
    install(CODE "file(RPATH_REMOVE
      FILE \"\${CMAKE_INSTALL_PREFIX}/${PREFILLKIT_INSTALL_DIR}/$<TARGET_FILE_NAME:${target}>\")")
  endif()
endfunction()

include(ops/runtime/${PREFILLKIT_BACKEND}/build.cmake)

# llama.cpp as a peer. ci/sessions/bench.py builds it, and passes its source as LLAMA_CPP.
cmake_minimum_required(VERSION 3.24)
project(llama_peer C CXX)
set(CMAKE_BUILD_TYPE Release)
# All the libraries go where llama.cpp puts its own, and that folder can be moved.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(BUILD_SHARED_LIBS ON CACHE BOOL "")
add_subdirectory(${LLAMA_CPP} llama.cpp)
# It only builds graphs, and the arithmetic is all ggml's. This halves the wait.
target_compile_options(llama PRIVATE -O1)
add_library(llama_peer SHARED llama_peer.cpp)
target_link_libraries(llama_peer PRIVATE llama)

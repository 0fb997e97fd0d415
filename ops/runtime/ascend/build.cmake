# The Ascend library. CANN's bisheng compiles each operator's ascend/device.cpp, and does the
# link. The rest is ordinary C++.
set(cann "$ENV{ASCEND_HOME_PATH}")
set(PREFILLKIT_PTO_INCLUDE "" CACHE PATH "The directory that holds pto/; empty fetches the pinned one")

find_program(PREFILLKIT_BISHENG bisheng HINTS "${cann}/bin" "${cann}/compiler/ccec_compiler/bin")
if(NOT PREFILLKIT_BISHENG OR NOT EXISTS "${cann}/include/acl/acl.h")
  message(FATAL_ERROR "The Ascend kernels need the CANN toolkit and its compiler, bisheng. "
    "Install CANN 9 and source its set_env.sh. ASCEND_HOME_PATH is '${cann}'.")
endif()

if(DEFINED PREFILLKIT_TOOLKIT_VERSION)
  file(STRINGS "${cann}/${CMAKE_HOST_SYSTEM_PROCESSOR}-linux/ascend_toolkit_install.info" found
    REGEX "^version=")
  string(REGEX MATCH "[0-9]+\\.[0-9]+" found "${found}")
  if(NOT found VERSION_EQUAL PREFILLKIT_TOOLKIT_VERSION)
    message(FATAL_ERROR "This plugin is for CANN ${PREFILLKIT_TOOLKIT_VERSION}, but ${cann} is "
      "${found}. Source the right set_env.sh.")
  endif()
endif()

set(PTO_INCLUDE "${PREFILLKIT_PTO_INCLUDE}")
if(NOT PTO_INCLUDE)
  set(PTO_INCLUDE "${PROJECT_BINARY_DIR}/pto-isa")
  find_package(Python REQUIRED COMPONENTS Interpreter)
  include(${CMAKE_CURRENT_LIST_DIR}/pto.cmake)
endif()

file(GLOB device_sources CONFIGURE_DEPENDS ops/*/ascend/device.cpp)
file(GLOB host_sources CONFIGURE_DEPENDS ops/*/ascend/*.cpp)
list(REMOVE_ITEM host_sources ${device_sources})
file(GLOB_RECURSE headers CONFIGURE_DEPENDS ops/*.h)
foreach(source IN LISTS device_sources)
  string(REGEX REPLACE ".*/([^/]+)/ascend/device.cpp" "\\1" operator "${source}")
  set(object "${PROJECT_BINARY_DIR}/${operator}.o")
  # dav-c220 is A2 and A3, with cube and vector code in one kernel. The pinned PTO comes first,
  # because CANN's own copy can be older.
  add_custom_command(OUTPUT "${object}"
    COMMAND "${PREFILLKIT_BISHENG}" -xcce --cce-aicore-arch=dav-c220 -DMEMORY_BASE -std=c++17 -O2 -fPIC
      -mllvm -cce-aicore-stack-size=0x8000 -mllvm -cce-aicore-function-stack-size=0x8000
      "-I${PTO_INCLUDE}" "-I${cann}/include"
      -c "${source}" -o "${object}"
    DEPENDS "${source}" ${headers}
    VERBATIM)
  list(APPEND device_objects "${object}")
endforeach()
string(REPLACE "<CMAKE_CXX_COMPILER>" "\"${PREFILLKIT_BISHENG}\" --cce-fatobj-link"
  CMAKE_CXX_CREATE_SHARED_LIBRARY "${CMAKE_CXX_CREATE_SHARED_LIBRARY}")

prefillkit_library(ascend ${host_sources} ${device_objects})
target_include_directories(prefillkit_ascend SYSTEM PRIVATE "${cann}/include")
target_link_directories(prefillkit_ascend PRIVATE "${cann}/lib64")
target_link_libraries(prefillkit_ascend PRIVATE ascendcl runtime)

# The wheel embeds PTO, so it carries the copyright and licence notice that opens PTO's headers.
if(DEFINED SKBUILD_METADATA_DIR)
  file(READ "${PTO_INCLUDE}/pto/pto-inst.hpp" pto_header)
  string(REGEX MATCH "Copyright[^*]*" pto_notice "${pto_header}")
  file(WRITE "${PROJECT_BINARY_DIR}/LICENSE-CANN-PTO"
    "This library contains code from CANN's PTO tile library, pto-isa.\n\n${pto_notice}")
  install(FILES "${PROJECT_BINARY_DIR}/LICENSE-CANN-PTO" DESTINATION ${SKBUILD_METADATA_DIR}/licenses)
endif()

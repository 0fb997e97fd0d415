# The CUDA library. Set CUDACXX and CUDAHOSTCXX to choose the compilers.
#
# nvcc.flags has nvcc's options and chips.flags the machine code that ships, oldest first. The GPU
# check, which has no CMake, builds from the same two. -O1 is for the host code alone, which only
# checks and launches. All machine code comes from two PTX targets, with and without hardware FP8,
# and both ship: so the emulator can run the source of everything in the library, and a driver can
# compile them for other chips.
set(PREFILLKIT_CUDA_ARCHITECTURES all CACHE STRING "The chips that get machine code, such as 89,90")
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_FLAGS_RELEASE "")
# Linked statically, the library loads beside any torch, and without a driver.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

if(DEFINED PREFILLKIT_TOOLKIT_VERSION)
  string(REGEX MATCH "^[0-9]+\\.[0-9]+" found ${CMAKE_CUDA_COMPILER_VERSION})
  if(NOT found VERSION_EQUAL PREFILLKIT_TOOLKIT_VERSION)
    message(FATAL_ERROR "This plugin is for CUDA ${PREFILLKIT_TOOLKIT_VERSION}, but "
      "${CMAKE_CUDA_COMPILER} is ${found}. Set CUDACXX to the right nvcc.")
  endif()
endif()

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/chips.flags)
file(STRINGS ${CMAKE_CURRENT_LIST_DIR}/chips.flags shipped)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13)
  list(FILTER shipped EXCLUDE REGEX sm_110)
endif()
string(REPLACE "," ";" chips "${PREFILLKIT_CUDA_ARCHITECTURES}")
if(chips STREQUAL all)
  set(targets ${shipped})
  set(chips "")
endif()
foreach(chip IN LISTS chips)
  if(NOT chip MATCHES "^[0-9]+$" OR chip LESS 80)
    message(FATAL_ERROR "PREFILLKIT_CUDA_ARCHITECTURES has '${chip}', "
      "expected all, or numbers from 80 up such as 89,90")
  endif()
  foreach(line IN LISTS shipped)
    string(REGEX MATCH "(.*sm_)([0-9]+)" _ ${line})
    if(CMAKE_MATCH_2 LESS_EQUAL chip)
      set(target ${CMAKE_MATCH_1}${chip})
    endif()
  endforeach()
  list(APPEND targets ${target})
endforeach()

set(flags ${CMAKE_CURRENT_LIST_DIR}/nvcc.flags)
file(GLOB kernels CONFIGURE_DEPENDS ops/*/cuda/*.cu)
prefillkit_library(cuda ${kernels})
set_source_files_properties(${kernels} PROPERTIES
  COMPILE_OPTIONS "--options-file=${flags};${targets}" OBJECT_DEPENDS ${flags})
set_target_properties(prefillkit_cuda PROPERTIES LINKER_LANGUAGE CXX)

# The wheel embeds NVIDIA's runtime, so it carries NVIDIA's licence.
if(DEFINED SKBUILD_METADATA_DIR)
  cmake_path(GET CMAKE_CUDA_COMPILER PARENT_PATH nvcc_dir)
  find_file(PREFILLKIT_CUDA_LICENSE NAMES EULA.txt LICENSE NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH
    PATHS ${nvcc_dir}/.. ${nvcc_dir}/../../.. REQUIRED)
  file(STRINGS ${PREFILLKIT_CUDA_LICENSE} mentions REGEX "NVIDIA" LIMIT_COUNT 1)
  if(NOT mentions)
    message(FATAL_ERROR "${PREFILLKIT_CUDA_LICENSE} is not NVIDIA's licence. "
      "Set PREFILLKIT_CUDA_LICENSE to the toolkit's EULA.")
  endif()
  install(FILES ${PREFILLKIT_CUDA_LICENSE} DESTINATION ${SKBUILD_METADATA_DIR}/licenses
    RENAME LICENSE-NVIDIA-CUDA)
endif()

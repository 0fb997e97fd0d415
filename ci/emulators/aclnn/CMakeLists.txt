# The product's libcust_opapi.so on a fake of CANN, and programs that call it. build.py sets:
#   OPS       the product's ops folder
#   KERNELS   the Ascend library on the simulator
#   HEADERS   the folder that holds CANN's acl/
#   PROGRAMS  sources, each of which becomes a program
cmake_minimum_required(VERSION 3.24)
project(aclnn_emulator LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_INSTALL_MESSAGE NEVER)
add_compile_options(-Wall -Wextra -Werror)
add_link_options(LINKER:-z,defs LINKER:--no-as-needed)
include_directories(SYSTEM include "${HEADERS}")

# The simulator's library takes the place of the Ascend build's objects.
add_library(prefillkit_ascend OBJECT IMPORTED)
set_target_properties(prefillkit_ascend PROPERTIES IMPORTED_OBJECTS "${KERNELS}")

add_library(nnopbase SHARED nnopbase.cpp)
add_library(ascendcl SHARED ascendcl.cpp $<TARGET_OBJECTS:prefillkit_ascend>)
target_link_libraries(ascendcl PRIVATE nnopbase)
install(TARGETS nnopbase ascendcl LIBRARY DESTINATION lib64)

add_library(prefillkit_cann INTERFACE)
target_link_libraries(prefillkit_cann INTERFACE ascendcl)
set(PREFILLKIT_INSTALL_DIR plugin)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
include("${OPS}/runtime/aclnn/build.cmake")

file(GLOB public_folders "${OPS}/*/aclnn")
foreach(source IN LISTS PROGRAMS)
  cmake_path(GET source STEM program)
  add_executable(${program} "${source}")
  target_include_directories(${program} PRIVATE ${public_folders})
  target_link_libraries(${program} PRIVATE cust_opapi nnopbase ascendcl)
  install(TARGETS ${program} RUNTIME DESTINATION bin)
endforeach()

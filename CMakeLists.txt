cmake_minimum_required(VERSION 3.18...3.31)
project(glovebox LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)
nanobind_add_module(
  _native NB_STATIC NOSTRIP native/module.cpp native/shares/bindings.cpp native/steps/bindings.cpp
  native/oblivious/bindings.cpp native/trees/bindings.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)

# The kernels are built once for each instruction set, and the module picks one at run time.
function(add_target symbol name vector_bytes)
  add_library(${symbol} OBJECT native/kernels.cpp native/shares/passes.cpp native/steps/steps.cpp)
  target_sources(${symbol} PRIVATE native/guarded/kernels.cpp)
  target_sources(${symbol} PRIVATE native/oblivious/arithmetic.cpp native/oblivious/networks.cpp)
  target_sources(${symbol} PRIVATE native/trees/kernels.cpp)
  target_compile_definitions(
    ${symbol} PRIVATE TARGET=${symbol} TARGET_NAME="${name}" VECTOR_BYTES=${vector_bytes})
  target_compile_options(${symbol} PRIVATE -O3 -Wall -Wextra -ffp-contract=fast -fno-math-errno ${ARGN})
  target_link_libraries(_native PRIVATE ${symbol})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_target(baseline neon 16)
else()
  add_target(baseline baseline 16)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_target(avx2 avx2 32 -mavx2 -mfma)
  add_target(avx512 avx512 64 -mavx512f -mavx512dq -mfma)
  target_compile_definitions(_native PRIVATE GLOVEBOX_X86)
endif()

install(TARGETS _native LIBRARY DESTINATION glovebox)

cmake_minimum_required(VERSION 3.18)
project(nuq_kernels LANGUAGES NONE)

option(NUQ_WERROR "Treat warnings and register spills as errors, and require a compiler" OFF)
set(NUQ_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO if nvcc is found")
set(NUQ_CUDA_ARCHITECTURES "" CACHE STRING "As in CMAKE_CUDA_ARCHITECTURES, in place of the usual")

# The package works without the kernels, so a missing compiler must not stop the install.
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(MSVC OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  if(NUQ_WERROR)
    message(FATAL_ERROR "The kernels need GCC or Clang.")
  endif()
  message(WARNING "Neither GCC nor Clang was found: installing without the native kernels.")
  return()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# A fused multiply-add rounds once where the reference rounds twice.
set(cxx_options -ffp-contract=off -fno-trapping-math -Wall -Wextra -Wshadow)
set(cuda_options --fmad=false --threads=0 -Xcompiler=-Wall,-Wextra)
if(NUQ_WERROR)
  list(APPEND cxx_options -Werror)
  list(APPEND cuda_options --Werror=all-warnings
       -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_options}>"
                    "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options}>")
include_directories(${CMAKE_CURRENT_SOURCE_DIR})

add_library(nuq_cpu SHARED cpu/api.cpp cpu/optimal.cpp cpu/selection.cpp cpu/step.cpp cpu/sweep.cpp)
set_target_properties(nuq_cpu PROPERTIES PREFIX "lib" SUFFIX ".so")

# Compiles the one kernel source again, in its own namespace, with the given flags.
function(add_instruction_set name)
  string(TOUPPER ${name} upper)
  add_library(nuq_${name} OBJECT cpu/kernels.cpp)
  target_compile_definitions(nuq_${name} PRIVATE NUQ_ISA=${name} NUQ_ISA_${upper})
  target_compile_options(nuq_${name} PRIVATE ${ARGN})
  target_sources(nuq_cpu PRIVATE $<TARGET_OBJECTS:nuq_${name}>)
  target_compile_definitions(nuq_cpu PRIVATE NUQ_HAS_${upper})
endfunction()

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ cstddef NUQ_TARGET_X86)
check_cxx_symbol_exists(__aarch64__ cstddef NUQ_TARGET_ARM)

add_instruction_set(generic)
if(NUQ_TARGET_X86)
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c)
elseif(NUQ_TARGET_ARM)
  add_instruction_set(neon)
endif()

install(TARGETS nuq_cpu LIBRARY DESTINATION nuq_observers RUNTIME DESTINATION nuq_observers)

if(NOT NUQ_CUDA MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "NUQ_CUDA must be AUTO, ON or OFF, got '${NUQ_CUDA}'.")
endif()
if(NUQ_CUDA STREQUAL "OFF")
  return()
endif()
find_program(nvcc nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda /opt/cuda PATH_SUFFIXES bin)
if(nvcc)
  # An nvcc that is too old, or that rejects the host compiler, must not stop an AUTO install.
  execute_process(
    COMMAND ${nvcc} -std=c++17 -arch=sm_90 -I${CMAKE_CURRENT_SOURCE_DIR} -ccbin ${CMAKE_CXX_COMPILER}
            -x cu -c ${CMAKE_CURRENT_SOURCE_DIR}/cuda/walk.cuh -o ${CMAKE_CURRENT_BINARY_DIR}/probe.o
    RESULT_VARIABLE nvcc_failed ERROR_VARIABLE nvcc_message OUTPUT_QUIET)
endif()
if(NOT nvcc OR nvcc_failed)
  if(NUQ_CUDA STREQUAL "ON")
    message(FATAL_ERROR "NUQ_CUDA=ON needs a working nvcc, 11.8 or later. ${nvcc_message}")
  endif()
  message(STATUS "No working nvcc: installing without the CUDA kernels. ${nvcc_message}")
  return()
endif()

if(NOT NUQ_CUDA_ARCHITECTURES)
  # The PTX of sm_90 serves every later device that has no code of its own.
  set(NUQ_CUDA_ARCHITECTURES 75-real 80-real 90)
  execute_process(COMMAND ${nvcc} --list-gpu-code OUTPUT_VARIABLE known_to_nvcc)
  foreach(newer 100 120)
    if(known_to_nvcc MATCHES "sm_${newer}")
      list(APPEND NUQ_CUDA_ARCHITECTURES ${newer}-real)
    endif()
  endforeach()
endif()

set(CMAKE_CUDA_COMPILER ${nvcc})
set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
set(CMAKE_CUDA_ARCHITECTURES ${NUQ_CUDA_ARCHITECTURES})
enable_language(CUDA)
add_library(nuq_cuda SHARED cuda/api.cu)
# With the static runtime, the library loads on a machine that has no driver.
set_target_properties(nuq_cuda PROPERTIES PREFIX "lib" SUFFIX ".so" CUDA_STANDARD 17
                      CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
install(TARGETS nuq_cuda LIBRARY DESTINATION nuq_observers)

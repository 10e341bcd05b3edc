cmake_minimum_required(VERSION 3.18)
project(nuq_kernels LANGUAGES NONE)

option(NUQ_WERROR "Treat warnings and register spills as errors, and require a compiler" OFF)
set(NUQ_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO if nvcc is found")
set(NUQ_CUDA_ARCHITECTURES "" CACHE STRING "As in CMAKE_CUDA_ARCHITECTURES, in place of the usual")
if(NOT NUQ_CUDA MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "NUQ_CUDA must be AUTO, ON or OFF, got '${NUQ_CUDA}'.")
endif()

# The package works without the kernels, so a missing compiler must not stop the install.
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
else()
  unset(CMAKE_CXX_COMPILER CACHE)  # So that the next build in this folder looks again.
endif()
if(MSVC OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  if(NUQ_WERROR OR NUQ_CUDA STREQUAL "ON")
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

function(add_installed_library name)
  add_library(${name} SHARED ${ARGN})
  set_target_properties(${name} PROPERTIES PREFIX "lib" SUFFIX ".so")
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
    target_link_options(${name} PRIVATE "LINKER:--version-script=${exports}")
    set_target_properties(${name} PROPERTIES LINK_DEPENDS ${exports})
  endif()
  install(TARGETS ${name} LIBRARY DESTINATION nuq_observers RUNTIME DESTINATION nuq_observers)
endfunction()

# The CUDA kernels. They take longest, and jobs start in the order of this file.

if(NUQ_CUDA STREQUAL "OFF")
  set(without_cuda "NUQ_CUDA is OFF")
else()
  find_program(nvcc nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda /opt/cuda
               PATH_SUFFIXES bin)
  if(nvcc)
    # An nvcc that is too old, or that rejects the host compiler, must not stop an AUTO install.
    execute_process(
      COMMAND ${nvcc} -std=c++17 -arch=sm_90 -I${CMAKE_CURRENT_SOURCE_DIR} -ccbin ${CMAKE_CXX_COMPILER}
              -x cu -c ${CMAKE_CURRENT_SOURCE_DIR}/cuda/walk.cuh -o ${CMAKE_CURRENT_BINARY_DIR}/probe.o
      RESULT_VARIABLE nvcc_failed ERROR_VARIABLE nvcc_message OUTPUT_QUIET)
    if(nvcc_failed)
      set(without_cuda "${nvcc} cannot compile them. They need version 11.8 or later.\n${nvcc_message}")
      unset(nvcc CACHE)
    endif()
  else()
    set(without_cuda "there is no nvcc in CUDA_HOME, on PATH or in /usr/local/cuda")
  endif()
endif()

if(DEFINED without_cuda AND NUQ_CUDA STREQUAL "ON")
  message(FATAL_ERROR "NUQ_CUDA=ON requires the CUDA kernels, but ${without_cuda}")
elseif(NOT DEFINED without_cuda)
  string(REGEX MATCHALL "[^ ,;]+" architectures "${NUQ_CUDA_ARCHITECTURES}")
  if(NOT architectures)
    # The PTX of sm_90 serves every later device that has no code of its own.
    set(architectures 75-real 80-real 90)
    execute_process(COMMAND ${nvcc} --list-gpu-code OUTPUT_VARIABLE known_to_nvcc)
    foreach(newer 100 120)
      if(known_to_nvcc MATCHES "sm_${newer}")
        list(APPEND architectures ${newer}-real)
      endif()
    endforeach()
  endif()

  set(CMAKE_CUDA_COMPILER ${nvcc})
  set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
  set(CMAKE_CUDA_ARCHITECTURES ${architectures})
  enable_language(CUDA)
  add_installed_library(nuq_cuda cuda/api.cu)
  # With the static runtime, the library loads on a machine that has no driver.
  set_target_properties(nuq_cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static
                        CUDA_VISIBILITY_PRESET hidden)
endif()

# The CPU kernels: one source, compiled in its own namespace for each instruction set.

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ cstddef NUQ_TARGET_X86)
check_cxx_symbol_exists(__aarch64__ cstddef NUQ_TARGET_ARM)
if(NUQ_TARGET_X86)
  set(instruction_sets avx2 avx512)
elseif(NUQ_TARGET_ARM)
  set(instruction_sets neon)
endif()
list(APPEND instruction_sets generic)
set(avx2_options -mavx2 -mfma -mf16c)
set(avx512_options -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c)

foreach(name ${instruction_sets})
  string(TOUPPER ${name} upper)
  add_library(nuq_${name} OBJECT cpu/kernels.cpp)
  target_compile_definitions(nuq_${name} PRIVATE NUQ_ISA=${name} NUQ_ISA_${upper})
  target_compile_options(nuq_${name} PRIVATE ${${name}_options})
  list(APPEND objects $<TARGET_OBJECTS:nuq_${name}>)
  list(APPEND available NUQ_HAS_${upper})
endforeach()

# As sources of the library itself, Make would compile these only after the instruction sets.
add_library(nuq_common OBJECT cpu/api.cpp cpu/optimal.cpp cpu/selection.cpp cpu/step.cpp)
target_compile_definitions(nuq_common PRIVATE ${available})
# The linker keeps the first copy of an inline function, which must run on every processor.
list(POP_BACK objects generic_objects)
add_installed_library(nuq_cpu $<TARGET_OBJECTS:nuq_common> ${generic_objects} ${objects})

list(JOIN instruction_sets " " listed)
message(STATUS "CPU kernels: ${listed}, with ${CMAKE_CXX_COMPILER} ${CMAKE_CXX_COMPILER_VERSION}")
if(DEFINED without_cuda)
  message(STATUS "CUDA kernels: skipped, because ${without_cuda}")
else()
  list(JOIN architectures " " listed)
  message(STATUS "CUDA kernels: ${listed}, with ${nvcc} ${CMAKE_CUDA_COMPILER_VERSION}")
  if(NOT NUQ_CUDA_ARCHITECTURES)
    message(STATUS "NUQ_CUDA_ARCHITECTURES=native would build for this machine's GPUs alone")
  endif()
endif()
message(STATUS "Each instruction set and architecture takes half a minute or more to compile")

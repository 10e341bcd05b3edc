cmake_minimum_required(VERSION 3.18)
project(nuq_kernels LANGUAGES NONE)

option(NUQ_WERROR "Treat compiler warnings as errors, and require a compiler" OFF)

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
add_compile_options(-ffp-contract=off -fno-trapping-math -Wall -Wextra -Wshadow)
if(NUQ_WERROR)
  add_compile_options(-Werror)
endif()
include_directories(${CMAKE_CURRENT_SOURCE_DIR})

add_library(nuq_cpu SHARED cpu/api.cpp cpu/optimal.cpp)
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
  add_instruction_set(avx2 -mavx2 -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c)
elseif(NUQ_TARGET_ARM)
  add_instruction_set(neon)
endif()

install(TARGETS nuq_cpu LIBRARY DESTINATION nuq_observers RUNTIME DESTINATION nuq_observers)

cmake_minimum_required(VERSION 3.25)

include(cmake/FindNvcc.cmake)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # Turing to Blackwell. The PTX serves the GPUs in between and after.
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80 90a-real 100-real 120-real)
endif()

project(trtgraft VERSION 0.1.0 LANGUAGES C CXX CUDA)

set(TRTGRAFT_OPERATORS resize pad grid_sample correlation deform_conv window_attention
    CACHE STRING "The folders of plugins/ops to build")
option(TRTGRAFT_WERROR "Treat warnings as errors" OFF)
option(TRTGRAFT_SANITIZE "Build host code with AddressSanitizer and UBSan" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

include(cmake/Warnings.cmake)
add_subdirectory(plugins)
include(cmake/Install.cmake)

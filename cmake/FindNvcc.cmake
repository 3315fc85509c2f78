# CMake looks only on the PATH. For a Python build, backend.py brings nvcc when there is none.
if(DEFINED CMAKE_CUDA_COMPILER OR DEFINED ENV{CUDACXX})
  return()
endif()

find_program(TRTGRAFT_NVCC nvcc PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES bin)
if(TRTGRAFT_NVCC)
  set(CMAKE_CUDA_COMPILER "${TRTGRAFT_NVCC}")
endif()

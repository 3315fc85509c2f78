set(patterns core/*.cpp core/*.cu capi/*.cpp tensorrt/*.cpp)
foreach(operator IN LISTS TRTGRAFT_OPERATORS)
  list(APPEND patterns ops/${operator}/*.cpp ops/${operator}/*.cu)
endforeach()
file(GLOB sources CONFIGURE_DEPENDS ${patterns})

add_library(trtgraft SHARED ${sources})
target_include_directories(trtgraft PRIVATE ${CMAKE_CURRENT_SOURCE_DIR} INTERFACE $<INSTALL_INTERFACE:include>)
target_include_directories(trtgraft SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
set_source_files_properties(capi/capi.cpp tensorrt/adapter_v3.cpp PROPERTIES COMPILE_DEFINITIONS
  "TRTGRAFT_VERSION=\"${PROJECT_VERSION}\";TRTGRAFT_ARCHITECTURES=\"${architectures}\"")
target_compile_options(trtgraft PRIVATE
  $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -Xfatbin=-compress-all>)
target_link_libraries(trtgraft PRIVATE ${CMAKE_DL_LIBS})
# A registry keeps pointers into the library for good, so it must never be unloaded.
target_link_options(trtgraft PRIVATE
  LINKER:-z,nodelete LINKER:--no-undefined
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(trtgraft PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

add_subdirectory(tensorrt/loaders)

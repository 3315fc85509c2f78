add_library(trtgraft_autoload SHARED autoload.c)
target_include_directories(trtgraft_autoload PRIVATE ${PROJECT_SOURCE_DIR}/plugins)
target_link_libraries(trtgraft_autoload PRIVATE trtgraft ${CMAKE_DL_LIBS})
set_target_properties(trtgraft_autoload PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} INSTALL_RPATH $ORIGIN BUILD_WITH_INSTALL_RPATH ON)

# On a plugin node, TensorRT-RTX's parser opens libtensorrt_rtx.so. Its wheel has no such file, and
# the parser then ends the process. rtx_alias has that soname and depends on the real library, so
# loading it first makes the name resolve. rtx_stub only lends the linker the real soname.
add_library(rtx_stub SHARED empty.c)
set_target_properties(rtx_stub PROPERTIES OUTPUT_NAME tensorrt_rtx SOVERSION 1)
add_library(rtx_alias SHARED empty.c)
target_link_libraries(rtx_alias PRIVATE rtx_stub)
target_link_options(rtx_alias PRIVATE LINKER:--no-as-needed)
set_target_properties(rtx_alias PROPERTIES
  OUTPUT_NAME tensorrt_rtx LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/rtx SKIP_BUILD_RPATH ON)

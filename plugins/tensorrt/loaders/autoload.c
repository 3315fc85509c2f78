/* libtrtgraft_autoload.so: registers the plugins when it is opened, for hosts that only open a
 * library (trtexec --staticPlugins, Triton, ONNX Runtime, Polygraphy). */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

#include "capi/trtgraft.h"

/* Polygraphy opens plugins before it imports TensorRT, whose wheel is on no library path. */
static void import_tensorrt_into_python(void) {
  int (*is_initialized)(void) = (int (*)(void))dlsym(RTLD_DEFAULT, "Py_IsInitialized");
  int (*lock)(void) = (int (*)(void))dlsym(RTLD_DEFAULT, "PyGILState_Ensure");
  void (*unlock)(int) = (void (*)(int))dlsym(RTLD_DEFAULT, "PyGILState_Release");
  void* (*import)(const char*) =
      (void* (*)(const char*))dlsym(RTLD_DEFAULT, "PyImport_ImportModule");
  void (*clear_error)(void) = (void (*)(void))dlsym(RTLD_DEFAULT, "PyErr_Clear");
  if (!is_initialized || !lock || !unlock || !import || !clear_error || !is_initialized()) return;

  const int state = lock();
  const char* const modules[] = {"tensorrt", "tensorrt_rtx"};
  for (size_t i = 0; i < sizeof(modules) / sizeof(*modules); ++i) {
    if (import(modules[i])) break;
    clear_error();
  }
  unlock(state);
}

/* With LD_PRELOAD, as for Triton, the host has not opened TensorRT yet. */
static void open_tensorrt(void) {
  const char* const sonames[] = {"libnvinfer.so.11", "libnvinfer.so.10", "libnvinfer.so.8",
                                 "libtensorrt_rtx.so.1"};
  for (size_t i = 0; i < sizeof(sonames) / sizeof(*sonames); ++i) {
    if (dlopen(sonames[i], RTLD_LAZY)) return;
  }
}

static int registers(void) { return trtgraft_register_plugins(NULL) == TRTGRAFT_OK; }

__attribute__((constructor)) static void register_on_load(void) {
  if (!registers()) import_tensorrt_into_python();
  if (!registers()) open_tensorrt();
  if (!registers()) {
    fprintf(stderr, "trtgraft: the plugins are not registered: %s\n", trtgraft_last_error());
  } else if (dlopen("libtensorrt_rtx.so.1", RTLD_LAZY | RTLD_NOLOAD)) {
    /* See rtx_alias in CMakeLists.txt. */
    if (!dlopen("$ORIGIN/rtx/libtensorrt_rtx.so", RTLD_LAZY)) {
      fprintf(stderr, "trtgraft: %s\n", dlerror());
    }
  }
}

/* The C interface to trtgraft's operators. It needs neither TensorRT nor CUDA's headers.
 *
 * The caller owns all memory and the stream. An operator is immutable, so threads may share it.
 * On failure a function returns a status other than TRTGRAFT_OK and sets trtgraft_last_error(). */
#ifndef TRTGRAFT_H_
#define TRTGRAFT_H_

#include <stddef.h>
#include <stdint.h>

#define TRTGRAFT_API __attribute__((visibility("default")))
#define TRTGRAFT_MAX_RANK 8

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  TRTGRAFT_OK = 0,
  TRTGRAFT_INVALID_ARGUMENT = 1,
  TRTGRAFT_NOT_TUNED = 2, /* TRTGRAFT_PATH_TUNED was asked for, and no tuned kernel applies */
  TRTGRAFT_CUDA_ERROR = 3,
  TRTGRAFT_INTERNAL_ERROR = 4
} trtgraft_status;

enum {
  TRTGRAFT_FLOAT32 = 0,
  TRTGRAFT_FLOAT16 = 1,
  TRTGRAFT_BFLOAT16 = 2,
  TRTGRAFT_FLOAT64 = 3,
  TRTGRAFT_INT32 = 4,
  TRTGRAFT_INT64 = 5,
  TRTGRAFT_INT16 = 6,
  TRTGRAFT_INT8 = 7,
  TRTGRAFT_UINT8 = 8,
  TRTGRAFT_UINT16 = 9,
  TRTGRAFT_UINT32 = 10,
  TRTGRAFT_UINT64 = 11,
  TRTGRAFT_BOOL = 12,
  TRTGRAFT_COMPLEX64 = 13,
  TRTGRAFT_COMPLEX128 = 14
};
enum { TRTGRAFT_INTS = 0, TRTGRAFT_FLOATS = 1, TRTGRAFT_STRING = 2 };
enum { TRTGRAFT_CPU = 0, TRTGRAFT_CUDA = 1 };
enum { TRTGRAFT_PATH_AUTO = 0, TRTGRAFT_PATH_GENERIC = 1, TRTGRAFT_PATH_TUNED = 2 };

typedef struct {
  const char* name;
  int32_t kind;       /* TRTGRAFT_INTS, TRTGRAFT_FLOATS or TRTGRAFT_STRING */
  int32_t count;      /* 1 for a scalar; for a string, its length */
  const void* values; /* int64_t, double or char */
} trtgraft_attribute;

typedef struct {
  void* data;
  int32_t type; /* TRTGRAFT_FLOAT32, ... */
  int32_t rank;
  int64_t shape[TRTGRAFT_MAX_RANK];
  int64_t strides[TRTGRAFT_MAX_RANK]; /* in elements; an output's must not overlap */
  /* Usually 0. In a channels-last tensor, the elements that follow each pixel's channels and
   * belong to the tensor. An input's are ignored, and an output's are zeroed. */
  int64_t channel_padding;
} trtgraft_tensor;

typedef struct {
  int32_t device;  /* TRTGRAFT_CPU or TRTGRAFT_CUDA: where every tensor and the workspace are */
  int32_t path;    /* TRTGRAFT_PATH_AUTO, unless a test wants one path */
  void* stream;    /* a cudaStream_t of the current context */
  void* workspace; /* aligned to 256 bytes */
  size_t workspace_size;
} trtgraft_launch;

typedef struct trtgraft_operator trtgraft_operator;

TRTGRAFT_API const char* trtgraft_version(void);
/* The CUDA architectures that this library was compiled for, as CMake spells them. */
TRTGRAFT_API const char* trtgraft_architectures(void);
/* The version of the CUDA runtime inside, such as 13000. The driver must be of that major. */
TRTGRAFT_API int32_t trtgraft_cuda_version(void);
/* The message of this thread's last failure. */
TRTGRAFT_API const char* trtgraft_last_error(void);
/* Such as "GraftResize"; null past the last one. */
TRTGRAFT_API const char* trtgraft_operator_name(int32_t index);

TRTGRAFT_API trtgraft_status trtgraft_create(const char* name, const trtgraft_attribute* attributes,
                                             int32_t attribute_count, trtgraft_operator** created);
TRTGRAFT_API void trtgraft_destroy(trtgraft_operator* op);
TRTGRAFT_API int32_t trtgraft_output_count(const trtgraft_operator* op);
/* The operator's ports, and its attributes with their defaults and bounds, as JSON. The text lives
 * until this thread's next call. Null on failure. */
TRTGRAFT_API const char* trtgraft_describe(const trtgraft_operator* op);

/* The bytes that an engine stores for the operator. They live as long as it does. */
TRTGRAFT_API const void* trtgraft_serialized(const trtgraft_operator* op, size_t* size);
TRTGRAFT_API trtgraft_status trtgraft_deserialize(const void* data, size_t size,
                                                  trtgraft_operator** created);

/* Checks the inputs, and fills in each output but for its data. The strides are dense, and
 * channels-last when the first input is. */
TRTGRAFT_API trtgraft_status trtgraft_infer(const trtgraft_operator* op,
                                            const trtgraft_tensor* inputs, int32_t input_count,
                                            trtgraft_tensor* outputs, int32_t output_count);
TRTGRAFT_API trtgraft_status trtgraft_workspace_size(
    const trtgraft_operator* op, const trtgraft_tensor* inputs, int32_t input_count,
    const trtgraft_tensor* outputs, int32_t output_count, int32_t device, size_t* size);
/* On the CPU it returns when done; on CUDA it only enqueues. `kernel`, unless null, receives the
 * name of the kernel that ran: "generic", or a tuned one's. */
TRTGRAFT_API trtgraft_status trtgraft_run(const trtgraft_operator* op,
                                          const trtgraft_tensor* inputs, int32_t input_count,
                                          const trtgraft_tensor* outputs, int32_t output_count,
                                          const trtgraft_launch* launch, const char** kernel);

/* The driver's cuMemcpy2DAsync, so that an upload works with a driver of any version. */
typedef int32_t (*trtgraft_send)(const void* copy, void* stream);
/* Of `size` bytes, it takes the first `width` in every `pitch`. Several threads copy them from
 * `source` to the same places in `pinned`, unless that is `source`. This thread calls `send` for
 * each stretch as soon as it is there, until one returns other than 0, which `sent_status` then
 * receives. */
TRTGRAFT_API trtgraft_status trtgraft_upload(uint64_t device, void* pinned, const void* source,
                                             size_t size, size_t width, size_t pitch, void* stream,
                                             trtgraft_send send, int32_t* sent_status);

/* Adds every operator to the plugin registry of a TensorRT that the process has loaded already.
 * `library` is its soname or path, or null for each one found. Repeating this is harmless. */
TRTGRAFT_API trtgraft_status trtgraft_register_plugins(const char* library);

#ifdef __cplusplus
}
#endif

#endif /* TRTGRAFT_H_ */

/* Kernels of your own behind every operation, and the record of which kernel ran.
 *
 * Callbacks are called on the threads that cast, perhaps on several at once, and must not throw.
 * Each returns null, or a message that says why it failed and stays valid until that thread's next
 * callback. Whenever one fails or declines, the built-in kernel does the work. */

#ifndef MXCAST_BACKEND_H_
#define MXCAST_BACKEND_H_

#include "status.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Whether casts may run registered kernels. They may not, unless this call or the variable
 * NVTE_ENABLE_CUTEDSL_QUANT_BACKEND says so. */
void mxcast_set_jit_enabled(int enabled);
int mxcast_jit_enabled(void);

typedef struct mxcast_dispatch {
  const char *backend; /* "cuda", "cpu" or a registered name; null before the first call */
  const char *reason;  /* why that one ran, for people to read */
  uint32_t key;        /* equal for calls of one configuration on one architecture */
} mxcast_dispatch;

/* Describes this thread's last successful operation. The strings last until the thread asks
 * again. */
mxcast_status mxcast_last_dispatch(mxcast_dispatch *result);

/* Protocol 1: the common casts, with TransformerEngine's arguments.
 *
 * What a kernel must do, for tensors of every shape. It is valid while the factory runs. */
typedef struct mxcast_kernel_config {
  const char *format;     /* "mxfp8", "mxfp8_e5m2" or "nvfp4" */
  const char *dtype;      /* of the input: "float32", "float16" or "bfloat16" */
  const char *activation; /* null, "gelu", "silu", "relu", "qgelu" or "srelu" */
  int rowwise, columnwise, swizzle;
  int amax;      /* the amax argument is passed */
  int dbias;     /* the workspace argument is passed */
  int backward;  /* the input is a gradient, to be multiplied by the activation's derivative */
  int device;    /* a CUDA ordinal, or -1 for the CPU */
  uint32_t arch; /* such as 90; 0 for the CPU */
  uint32_t key;
} mxcast_kernel_config;

/* A row-major tensor, laid out as DLPack's DLTensor. */
typedef struct mxcast_view {
  void *data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset; /* always 0 */
} mxcast_view;

/* The values are [M, N], with N a multiple of 16. What the config does not ask for is null. */
typedef struct mxcast_kernel_arguments {
  const mxcast_view *input;
  const mxcast_view *data, *scale; /* the padding of scales is zero, and must stay so */
  const mxcast_view *columnwise_data, *columnwise_scale;
  const mxcast_view *amax;             /* MXFP8 raises it, and NVFP4 reads it */
  const float *noop;                   /* null, or on the device: if it holds 1, write nothing */
  const mxcast_view *activation_input; /* in a backward pass */
  const mxcast_view *workspace;        /* gets the column sums of each 128 rows; backward, of 64 */
  cudaStream_t stream;
} mxcast_kernel_arguments;

/* A CUDA graph may hold on to a kernel, so its code and state must last as long as the process. */
typedef struct mxcast_kernel {
  const char *(*launch)(void *state, const mxcast_kernel_arguments *arguments);
  void *state;
} mxcast_kernel;

/* Fills in the kernel for a config, or declines by leaving it null. It is asked once per config and
 * device. */
typedef const char *(*mxcast_factory)(void *state, const mxcast_kernel_config *config,
                                      mxcast_kernel *kernel);

/* Adds a backend, or replaces the one of that name. The newest is asked first. With verify, a
 * kernel is used only after it has matched the built-in one on some small tensors. Unless release
 * is null, it is called with state once the factory can no longer be, also if this call fails. */
mxcast_status mxcast_register_backend(const char *name, mxcast_factory factory, void *state,
                                      void (*release)(void *state), int verify);

/* Protocol 2: every operation, with its options and arguments by name. The manual lists them. */

typedef struct mxcast_option {
  const char *name;
  const char *value; /* "true", "false", a decimal number, or a name such as "swiglu" */
} mxcast_option;

/* What a kernel must do. It is valid while the factory runs, which should decline if there is an
 * option or an argument that it does not know. */
typedef struct mxcast_operation_config {
  const char *operation;        /* "quantize", "dequantize", ... */
  const char *format;           /* null if the operation has none */
  const char *dtype;            /* of the unquantized values; null if there are none */
  const mxcast_option *options; /* those that differ from their defaults */
  size_t option_count;
  const char *const *arguments; /* their names, in order; the last is "stream" */
  size_t argument_count;
  int device;    /* a CUDA ordinal, or -1 for the CPU */
  uint32_t arch; /* such as 90; 0 for the CPU */
  uint64_t key;  /* equal wherever one kernel serves */
} mxcast_operation_config;

/* An argument's name says which member holds it. */
typedef union mxcast_argument {
  const mxcast_view *tensor;
  int64_t integer;
  float number;
  cudaStream_t stream;
} mxcast_argument;

/* A kernel that has written nothing may set *declined, to leave that one call to the built-in
 * kernel. Its code and state must last as long as the process. */
typedef struct mxcast_operation_kernel {
  const char *(*launch)(void *state, const mxcast_argument *arguments, int *declined);
  void *state;
} mxcast_operation_kernel;

typedef const char *(*mxcast_operation_factory)(void *state, const mxcast_operation_config *config,
                                                mxcast_operation_kernel *kernel);

/* As mxcast_register_backend. */
mxcast_status mxcast_register_operation_backend(const char *name, mxcast_operation_factory factory,
                                                void *state, void (*release)(void *state),
                                                int verify);

/* Names the backends in the order in which they are asked, and gives null after the last. The
 * string lasts until the thread asks again. */
mxcast_status mxcast_backend_name(size_t index, const char **result);

/* Sends this thread's calls to one backend, whatever mxcast_jit_enabled says, until it is called
 * with null. A call that the backend does not serve fails with MXCAST_ERROR_UNAVAILABLE and the
 * reason. "builtin" names the built-in kernels. */
mxcast_status mxcast_use_backend(const char *name);

/* Removes a backend. Like registering, it is safe while other threads cast. */
mxcast_status mxcast_unregister_backend(const char *name);

#ifdef __cplusplus
}
#endif

#endif /* MXCAST_BACKEND_H_ */

/* Backends written in C: registering, checking, replacing and removing them, and the switches. */

#include <math.h>

#include "check.h"

struct backend {
  enum { CORRECT, WRONG, DECLINES, FAILS, CANNOT_LAUNCH } behaviour;
  int asked, launched, released;
};

static unsigned char e4m3(float value) {
  const double size = fmin(fabs(value), 448);
  const int exponent = size < 0x1p-6 ? -6 : ilogb(size);
  const int code = (exponent + 6) * 8 + (int)nearbyint(ldexp(size, 3 - exponent));
  return (unsigned char)(code | (signbit(value) ? 0x80 : 0));
}

/* Rowwise MXFP8 of float32. */
static const char *launch(void *state, const mxcast_kernel_arguments *arguments) {
  struct backend *backend = state;
  const mxcast_view *input = arguments->input;
  const int64_t rows = input->shape[0], cols = input->shape[1];
  unsigned char *data = arguments->data->data, *scales = arguments->scale->data;
  backend->launched++;
  CHECK(input->ndim == 2 && input->type_bits == 32 && input->device_type == 1);
  CHECK(!arguments->columnwise_data && !arguments->amax && !arguments->workspace);
  if (backend->behaviour == CANNOT_LAUNCH) return "out of order";
  if (arguments->noop && *arguments->noop == 1) return NULL;

  for (int64_t row = 0; row < rows; row++) {
    const float *x = (const float *)input->data + row * input->strides[0];
    for (int64_t first = 0; first < cols; first += 32) {
      const int64_t end = first + 32 < cols ? first + 32 : cols;
      float amax = 0;
      int exponent = -127;
      for (int64_t i = first; i < end; i++) amax = fmaxf(amax, fabsf(x[i]));
      while (ldexp(1, exponent) < amax * (1.0f / 448)) exponent++;
      scales[row * arguments->scale->strides[0] + first / 32] =
          exponent + 127 + (backend->behaviour == WRONG);
      for (int64_t i = first; i < end; i++) data[row * cols + i] = e4m3(ldexpf(x[i], -exponent));
    }
  }
  return NULL;
}

static const char *factory(void *state, const mxcast_kernel_config *config, mxcast_kernel *kernel) {
  struct backend *backend = state;
  backend->asked++;
  CHECK(!strcmp(config->format, "mxfp8") && !strcmp(config->dtype, "float32") &&
        !config->activation);
  CHECK(config->rowwise && !config->columnwise && !config->swizzle && !config->amax &&
        !config->dbias);
  CHECK(!config->backward && config->device == -1 && config->arch == 0 && config->key != 0);
  if (backend->behaviour == FAILS) return "no compiler";
  if (backend->behaviour != DECLINES) *kernel = (mxcast_kernel){launch, backend};
  return NULL;
}

/* Protocol 2: MXFP8 to float32, for any number of rows but three. */
static const char *decode(void *state, const mxcast_argument *arguments, int *declined) {
  const mxcast_view *data = arguments[0].tensor, *scale = arguments[1].tensor;
  const struct backend *backend = state;
  const int64_t rows = data->shape[0], cols = data->shape[1];
  CHECK(arguments[3].stream == NULL);
  *declined = rows == 3;
  for (int64_t i = 0; i < rows * cols && !*declined; i++) {
    const int code = ((unsigned char *)data->data)[i], field = code >> 3 & 15;
    const int power = ((unsigned char *)scale->data)[i / cols * scale->strides[0] + i % cols / 32];
    const int steps = (code & 7) + (field || backend->behaviour == WRONG ? 8 : 0);
    const double size = ldexp(steps, (field ? field : 1) - 10 + power - 127);
    ((float *)arguments[2].tensor->data)[i] = (float)(code & 0x80 ? -size : size);
  }
  return NULL;
}

static const char *operation_factory(void *state, const mxcast_operation_config *config,
                                     mxcast_operation_kernel *kernel) {
  static const char *const names[] = {"data", "scale", "out", "stream"};
  if (strcmp(config->operation, "dequantize")) return NULL;
  CHECK(!strcmp(config->format, "mxfp8") && !strcmp(config->dtype, "float32"));
  CHECK(config->argument_count == 4 && config->device == -1 && config->arch == 0 && config->key);
  for (int i = 0; i < 4; i++) CHECK(!strcmp(config->arguments[i], names[i]));
  if (config->option_count) {
    CHECK(!strcmp(config->options->name, "swizzle") && !strcmp(config->options->value, "true"));
    return "no swizzling";
  }
  *kernel = (mxcast_operation_kernel){decode, state};
  return NULL;
}

static void release(void *state) { ((struct backend *)state)->released++; }

/* Whether `name` ran the last call, for a reason that holds `words`. */
static int ran(const char *name, const char *words) {
  mxcast_dispatch dispatch;
  OK(mxcast_last_dispatch(&dispatch));
  fprintf(stderr, "%s: %s\n", dispatch.backend, dispatch.reason);
  return strcmp(dispatch.backend, name) == 0 && strstr(dispatch.reason, words);
}

/* Dequantizes up to four rows, and checks the values if that succeeds. */
static mxcast_status dequantize(size_t rows, unsigned char swizzled) {
  _Alignas(16) unsigned char data[4 * 32] = {0x76, 0x81}, scales[128 * 4] = {0x80};
  _Alignas(16) float values[4 * 32] = {0};
  NVTETensor q = tensor(NVTE_MXFP8_1D_SCALING, data, kNVTEFloat8E4M3, rows, 32);
  NVTETensor out = tensor(NVTE_DELAYED_TENSOR_SCALING, values, kNVTEFloat32, rows, 32);
  set(q, kNVTERowwiseScaleInv, scales, kNVTEFloat8E8M0, 128, 4);
  OK(mxcast_set_tensor_param_v2(q, kNVTEWithGEMMSwizzledScales, &swizzled, 1));
  const mxcast_status status = mxcast_dequantize(q, out, NULL);
  CHECK(status == MXCAST_OK ? values[0] == 448 && values[1] == -0x1p-8f : values[0] == 0);
  return status;
}

/* Casts, checks the bytes, and says whether `name` ran for a reason that holds `words`. */
static int cast_by(const char *name, const char *words) {
  _Alignas(16) float values[32] = {449, 17, 19, -1e-4f};
  _Alignas(16) unsigned char data[32] = {0}, scales[128 * 4] = {0};
  NVTETensor x = tensor(NVTE_DELAYED_TENSOR_SCALING, values, kNVTEFloat32, 1, 32);
  NVTETensor q = tensor(NVTE_MXFP8_1D_SCALING, data, kNVTEFloat8E4M3, 1, 32);
  set(q, kNVTERowwiseScaleInv, scales, kNVTEFloat8E8M0, 128, 4);
  nvte_quantize(x, q, NULL);
  CHECK(scales[0] == 0x80 && memcmp(data, "\x76\x50\x52\x80", 4) == 0);
  return ran(name, words);
}

static void any_operation(void) {
  static struct backend good = {.behaviour = CORRECT}, wrong = {.behaviour = WRONG};
  const char *name = NULL;
  OK(mxcast_register_operation_backend("mine", operation_factory, &wrong, release, 1));
  CHECK(dequantize(4, 0) == MXCAST_OK && ran("cpu", "failed verification"));
  OK(mxcast_register_operation_backend("mine", operation_factory, &good, NULL, 1));
  CHECK(wrong.released == 1 && cast_by("cpu", "mine: declined quantize"));
  CHECK(dequantize(3, 0) == MXCAST_OK && ran("cpu", "declined this call"));
  CHECK(dequantize(4, 0) == MXCAST_OK && ran("mine", "verified"));
  CHECK(dequantize(4, 1) == MXCAST_OK && ran("cpu", "no swizzling"));

  CHECK(mxcast_backend_name(0, &name) == MXCAST_OK && !strcmp(name, "mine"));
  CHECK(mxcast_backend_name(9, &name) == MXCAST_OK && name == NULL);

  mxcast_set_jit_enabled(0);
  CHECK(mxcast_use_backend("yours") == MXCAST_ERROR_UNAVAILABLE);
  OK(mxcast_use_backend("mine"));
  CHECK(dequantize(4, 0) == MXCAST_OK && ran("mine", ""));
  CHECK(dequantize(3, 0) == MXCAST_ERROR_UNAVAILABLE && strstr(mxcast_last_error(), "declined"));
  OK(mxcast_use_backend(NULL));
  CHECK(dequantize(4, 0) == MXCAST_OK && ran("cpu", "switched off"));
}

int main(void) {
  static struct backend good = {.behaviour = CORRECT}, wrong = {.behaviour = WRONG},
                        shy = {.behaviour = DECLINES}, broken = {.behaviour = FAILS},
                        stuck = {.behaviour = CANNOT_LAUNCH}, unnamed;
  void (*const switches[])(int) = {nvte_set_cutedsl_backend, nvte_set_cutedsl_quant_backend,
                                   mxcast_set_jit_enabled};

  OK(mxcast_register_backend("mine", factory, &good, release, 1));
  CHECK(!mxcast_jit_enabled() && cast_by("cpu", "") && good.asked == 0);
  for (int i = 0; i < 3; i++) {
    switches[i](0);
    CHECK(!mxcast_jit_enabled() && cast_by("cpu", ""));
    switches[i](1);
    CHECK(mxcast_jit_enabled() && cast_by("mine", ""));
  }
  CHECK(good.asked == 1 && good.launched > 3);

  OK(mxcast_register_backend("newer", factory, &shy, release, 1));
  CHECK(cast_by("mine", "") && shy.asked == 1);
  OK(mxcast_unregister_backend("newer"));
  CHECK(shy.released == 1 && mxcast_unregister_backend("newer") == MXCAST_ERROR_VALUE);

  OK(mxcast_register_backend("mine", factory, &wrong, NULL, 1));
  CHECK(good.released == 1 && cast_by("cpu", "mine") && wrong.launched > 0);
  OK(mxcast_register_backend("mine", factory, &broken, NULL, 1));
  CHECK(cast_by("cpu", "no compiler") && cast_by("cpu", "no compiler") && broken.asked == 1);
  OK(mxcast_register_backend("mine", factory, &stuck, NULL, 0));
  CHECK(cast_by("cpu", "out of order") && cast_by("cpu", "out of order") && stuck.launched == 1);

  CHECK(mxcast_register_backend(NULL, factory, &unnamed, release, 1) == MXCAST_ERROR_VALUE);
  CHECK(mxcast_register_backend("mine", NULL, &unnamed, release, 1) == MXCAST_ERROR_VALUE);
  CHECK(unnamed.released == 2);

  any_operation();
  return 0;
}

/* The C interface of mxcast: TransformerEngine's casts, their twins that return a status, and what
 * only mxcast can do. */

#ifndef MXCAST_MXCAST_H_
#define MXCAST_MXCAST_H_

#include "backend.h"
#include "nvte.h"
#include "status.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The version of the library, such as "0.1.0". */
const char *mxcast_version(void);

/* The scaling mode of MXFP4: kNVTEFloat4E2M1 data with a kNVTEFloat8E8M0 scale per 32 elements. Its
 * columnwise data and scales are transposed, as those of NVFP4 are. */
#define MXCAST_MXFP4_1D_SCALING ((NVTEScalingMode)120)

/* The scaling mode of MXFP8 whose columnwise data and scales are transposed too: they are the
 * rowwise cast of the transpose, which is how PyTorch's GEMMs take them. */
#define MXCAST_MXFP8_TRANSPOSED_1D_SCALING ((NVTEScalingMode)121)

/* What the rows of a group's members are multiples of, in place of 128; with 1 they are any
 * numbers, and 0 restores the default. Data stays contiguous, and each member's scales are padded
 * by themselves. A cast whose sizes are on a GPU needs scales for the worst case, which is at most
 * 127 more rows for each member. Columnwise FP4 needs an even align. */
mxcast_status mxcast_set_group_align(NVTEGroupedTensor tensor, size_t align);

/* How the MX formats round their scales: "up", "floor" or "even". Null restores the default, which
 * is "up" for MXFP8 and "even" for MXFP4. */
mxcast_status mxcast_set_scale_rounding(NVTEQuantizationConfig config, const char *rounding);

/* Makes casts overwrite the output's amax with that of the values that they cast. Otherwise NVFP4
 * reads it and the MX formats raise it. NVFP4 then takes a second pass over its input. */
mxcast_status mxcast_set_compute_amax(NVTEQuantizationConfig config, int enabled);

/* The next three keep handles, which must live while casts use the config. Null stands for none. */

/* Makes NVFP4 use this gain, one float32 for each member, in place of 2688 / amax. The output's
 * amax then receives 2688 / global_scale. */
mxcast_status mxcast_set_global_scale(NVTEQuantizationConfig config, NVTETensor global_scale);

/* Makes NVFP4 and MXFP4 give each block the scale, among the neighbours of its usual one, that
 * leaves the least squared error. importance, one float32 for each column, weights the rowwise
 * errors. */
mxcast_status mxcast_set_search(NVTEQuantizationConfig config, int enabled, NVTETensor importance);

/* Makes casts and amaxes multiply each row by a factor, after any activation, as nvte_scaled_swiglu
 * does. In a backward pass through an activation, row_factors_grad receives their gradient. */
mxcast_status mxcast_set_row_factors(NVTEQuantizationConfig config, NVTETensor row_factors,
                                     NVTETensor row_factors_grad);

/* A constant for the four calls below: "limit" (by default 7), "alpha" (1.702) or "offset" (1) of
 * "clamped_swiglu", or "beta1" (4) or "beta2" (25) of "situglu". */
mxcast_status mxcast_set_activation_parameter(NVTEQuantizationConfig config, const char *name,
                                              float value);

/* Any activation, then any cast. The activation is named as in nvte.h ("gelu", "swiglu",
 * "clamped_swiglu", ...), or is null for none. The output may be unquantized. */
mxcast_status mxcast_forward(const char *activation, NVTETensor input, NVTETensor output,
                             NVTEQuantizationConfig config, cudaStream_t stream);
mxcast_status mxcast_group_forward(const char *activation, NVTEGroupedTensor input,
                                   NVTEGroupedTensor output, NVTEQuantizationConfig config,
                                   cudaStream_t stream);

/* Casts the gradient of the activation's input, and sums its columns unless dbias is null. The
 * workspace is that of nvte_quantize_dbias. Without an activation, grad itself is cast and input
 * must be null. */
mxcast_status mxcast_backward(const char *activation, NVTETensor grad, NVTETensor input,
                              NVTETensor output, NVTETensor dbias, NVTETensor workspace,
                              NVTEQuantizationConfig config, cudaStream_t stream);
mxcast_status mxcast_group_backward(const char *activation, NVTEGroupedTensor grad,
                                    NVTEGroupedTensor input, NVTEGroupedTensor output,
                                    NVTEGroupedTensor dbias, NVTETensor workspace,
                                    NVTEQuantizationConfig config, cudaStream_t stream);

/* The norm "rms" or "layer" of input + residual, then any cast. The arguments are those of
 * nvte_layernorm_fwd, but bias may be null, and mean must be null for "rms". The sum is rounded to
 * the input's type and stored in residual_out, which may be residual itself; or both are null.
 * Scales lie as their label says. */
mxcast_status mxcast_norm(const char *norm, NVTETensor input, NVTETensor residual,
                          NVTETensor weight, NVTETensor bias, float eps, int zero_centered,
                          NVTETensor output, NVTETensor residual_out, NVTETensor mean,
                          NVTETensor rstd, NVTEQuantizationConfig config, cudaStream_t stream);

/* out = x w^T + bias, for an x of [..., K], a quantized w of [N, K] and an out of [..., N]. The
 * rowwise copy of w is read in place, and compact scales need no padding. x is quantized too, or
 * has the type of out and bias: bfloat16, float16 or, on the CPU, float32. bias is [N], or null. */
mxcast_status mxcast_linear(NVTETensor x, NVTETensor w, NVTETensor bias, NVTETensor out,
                            cudaStream_t stream);

/* The same for E experts, which are members of one shape. The rows of x are sorted by expert, and
 * group_sizes counts them in E int64 or int32. Rows of out past their sum are left alone. bias is
 * [E, N], or null. Counts on a GPU are not checked, but cause no access out of bounds. */
mxcast_status mxcast_group_linear(NVTETensor x, NVTEGroupedTensor w, NVTETensor bias,
                                  NVTETensor group_sizes, NVTETensor out, cudaStream_t stream);

#ifdef __cplusplus
}
#endif

#endif /* MXCAST_MXCAST_H_ */

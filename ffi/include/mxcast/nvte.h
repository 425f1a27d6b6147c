/* The casts of TransformerEngine's C API, as libmxcast provides them.
 *
 * A call runs where its memory is. Device, managed and pinned memory make it run on the GPU, in the
 * order of its stream and without synchronising. Ordinary host memory makes it run on the CPU, and
 * be done when it returns. All dimensions but the last count as rows: M of them, with N columns.
 *
 * A call that fails throws std::runtime_error, which ends a C program; mxcast.h has a twin of each
 * that returns a status. A call that is refused for its arguments has written nothing. */

#ifndef MXCAST_NVTE_H_
#define MXCAST_NVTE_H_

#include "types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Tensors ---- */

NVTETensor nvte_create_tensor(NVTEScalingMode mode);
void nvte_create_tensors(NVTEScalingMode mode, NVTETensor *tensors, size_t count);

/* Every destroy function ignores null. */
void nvte_destroy_tensor(NVTETensor tensor);
void nvte_destroy_tensors(NVTETensor *tensors, size_t count);

/* All ten handles of a pack, whatever its size says. */
void nvte_tensor_pack_create(NVTETensorPack *pack);
void nvte_tensor_pack_destroy(NVTETensorPack *pack);

/* With null sizes, the shape is ndim zeros. */
NVTEShape nvte_make_shape(const size_t *sizes, size_t ndim);

/* Setters copy the value from a buffer of at least its size. Getters store that size in *written,
 * unless written is null, and the value in the buffer, unless that is null. To a getter, a null
 * handle is a new one. The same holds for groups and configs. */
void nvte_set_tensor_param_v2(NVTETensor tensor, NVTETensorParam param, const void *buffer,
                              size_t size);
void nvte_get_tensor_param_v2(NVTETensor tensor, NVTETensorParam param, void *buffer, size_t size,
                              size_t *written);

/* The older pair, for the parameters that are buffers. */
void nvte_set_tensor_param(NVTETensor *tensor, NVTETensorParam param, const NVTEBasicTensor *value);
NVTEBasicTensor nvte_get_tensor_param(NVTETensor tensor, NVTETensorParam param);

/* Pointers. The amax and the scale must be float32; the rowwise block scales may have any type. */
void *nvte_tensor_data(NVTETensor tensor);
void *nvte_tensor_columnwise_data(NVTETensor tensor);
float *nvte_tensor_amax(NVTETensor tensor);
float *nvte_tensor_scale(NVTETensor tensor);
float *nvte_tensor_scale_inv(NVTETensor tensor);

/* The shape of the values, even if only their transpose is stored. The handle must not be null. */
NVTEShape nvte_tensor_shape(NVTETensor tensor);
size_t nvte_tensor_ndims(NVTETensor tensor);
size_t nvte_tensor_numel(NVTETensor tensor);
size_t nvte_tensor_size(NVTETensor tensor, size_t dim);

/* The shapes of the columnwise data and of the rowwise block scales, as they were set. */
NVTEShape nvte_tensor_columnwise_shape(NVTETensor tensor);
NVTEShape nvte_tensor_scale_inv_shape(NVTETensor tensor);

/* The type of the data, and the room that one copy takes. FP4 has an element size in bits only. */
NVTEDType nvte_tensor_type(NVTETensor tensor);
size_t nvte_tensor_element_size(NVTETensor tensor);
size_t nvte_tensor_element_size_bits(NVTETensor tensor);
size_t nvte_tensor_size_bytes(NVTETensor tensor);

NVTEScalingMode nvte_tensor_scaling_mode(NVTETensor tensor);

/* Zeroes the rowwise data and the amax, and nothing else. */
void nvte_zero_tensor(NVTETensor tensor, cudaStream_t stream);

/* ---- Configs ---- */

/* Wherever a cast takes a config, null stands for a new one. */
NVTEQuantizationConfig nvte_create_quantization_config(void);
void nvte_destroy_quantization_config(NVTEQuantizationConfig config);
void nvte_set_quantization_config_attribute(NVTEQuantizationConfig config,
                                            NVTEQuantizationConfigAttribute attribute,
                                            const void *buffer, size_t size);
void nvte_get_quantization_config_attribute(NVTEQuantizationConfig config,
                                            NVTEQuantizationConfigAttribute attribute, void *buffer,
                                            size_t size, size_t *written);

/* ---- Casts ---- */

/* The output's mode and data type choose the format, and the data that it has choose the
 * directions. MXFP8 raises the output's amax, if it has one. NVFP4 reads it, so compute it first;
 * without one, the tensor's scale is 1. Row-scaled NVFP4 writes it. Compact scales may
 * be labelled with their unpadded shape, and then have no padding. */
void nvte_quantize(NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_quantize_v2(NVTETensor input, NVTETensor output, NVTEQuantizationConfig config,
                      cudaStream_t stream);

/* noop holds one float32, read when the cast runs. If that is 1, nothing is written. Calls with an
 * activation, a dbias or a Hadamard transform ignore the flag of their config. */
void nvte_quantize_noop(NVTETensor input, NVTETensor output, NVTETensor noop, cudaStream_t stream);

/* From the rowwise copy if there is one, to float32, float16 or bfloat16. */
void nvte_dequantize(NVTETensor input, NVTETensor output, cudaStream_t stream);

/* Overwrites the output's amax with the largest magnitude in the input, NaN aside. If the amax has
 * a null pointer, the columnwise amax is written instead. */
void nvte_compute_amax(NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_compute_amax_with_config(NVTETensor input, NVTETensor output,
                                   NVTEQuantizationConfig config, cudaStream_t stream);

/* Copy the scales of one direction into the other order. Both tensors need the shape of their data,
 * which is not touched, and a kNVTEWithGEMMSwizzledScales that is true to their order. */
void nvte_swizzle_scaling_factors(NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_unswizzle_scaling_factors(NVTETensor input, NVTETensor output, cudaStream_t stream);

/* ---- Activations and dbias ---- */

/* In this section the output may be quantized or not. Forward, it receives f(input). */
void nvte_gelu(NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_silu(NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_relu(NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_qgelu(NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_srelu(NVTETensor input, NVTETensor output, cudaStream_t stream);

/* Backward, it receives grad * f'(input). */
void nvte_dgelu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_dsilu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_drelu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_dqgelu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_dsrelu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream);

/* dbias also receives the column sums, in the input's type. If the workspace has a null pointer,
 * the call only sets its shape and type: allocate that much, set the pointer, and call again. */
void nvte_quantize_dbias(NVTETensor input, NVTETensor output, NVTETensor dbias,
                         NVTETensor workspace, cudaStream_t stream);
void nvte_quantize_dbias_dgelu(NVTETensor grad, NVTETensor input, NVTETensor output,
                               NVTETensor dbias, NVTETensor workspace, cudaStream_t stream);
void nvte_quantize_dbias_dsilu(NVTETensor grad, NVTETensor input, NVTETensor output,
                               NVTETensor dbias, NVTETensor workspace, cudaStream_t stream);
void nvte_quantize_dbias_drelu(NVTETensor grad, NVTETensor input, NVTETensor output,
                               NVTETensor dbias, NVTETensor workspace, cudaStream_t stream);
void nvte_quantize_dbias_dqgelu(NVTETensor grad, NVTETensor input, NVTETensor output,
                                NVTETensor dbias, NVTETensor workspace, cudaStream_t stream);
void nvte_quantize_dbias_dsrelu(NVTETensor grad, NVTETensor input, NVTETensor output,
                                NVTETensor dbias, NVTETensor workspace, cudaStream_t stream);

/* Gated, from [M, 2H] to [M, H]: the first half of each row is activated, and the second gates
 * it. */
void nvte_glu(NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_geglu(NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_swiglu(NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_reglu(NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_qgeglu(NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_sreglu(NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_situglu(NVTETensor input, NVTETensor output, float beta1, float beta2,
                  cudaStream_t stream);

/* Their gradients: grad is [M, H], and the output has the shape of the input. */
void nvte_dglu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_dgeglu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_dswiglu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_dreglu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_dqgeglu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_dsreglu(NVTETensor grad, NVTETensor input, NVTETensor output, cudaStream_t stream);
void nvte_dsituglu(NVTETensor grad, NVTETensor input, NVTETensor output, float beta1, float beta2,
                   cudaStream_t stream);

/* SwiGLU with both halves clamped. The offset is added to the gate; before _v2 it is 1. */
void nvte_clamped_swiglu(NVTETensor input, NVTETensor output, float limit, float alpha,
                         cudaStream_t stream);
void nvte_clamped_dswiglu(NVTETensor grad, NVTETensor input, NVTETensor output, float limit,
                          float alpha, cudaStream_t stream);
void nvte_clamped_swiglu_v2(NVTETensor input, NVTETensor output, float limit, float alpha,
                            float offset, cudaStream_t stream);
void nvte_clamped_dswiglu_v2(NVTETensor grad, NVTETensor input, NVTETensor output, float limit,
                             float alpha, float offset, cudaStream_t stream);

/* ---- Activations with a factor for each row ---- */

/* The output, quantized or not, receives the activation times row_factors[row]. The M factors are
 * float32, float16 or bfloat16. A gate_interleave of 0 takes the halves of each row, as above. With
 * a multiple of 32, the activated values and their gates take turns, that many columns at a time.
 */
void nvte_scaled_srelu(NVTETensor input, NVTETensor row_factors, NVTETensor output,
                       cudaStream_t stream);
void nvte_scaled_swiglu(NVTETensor input, NVTETensor row_factors, NVTETensor output,
                        int64_t gate_interleave, cudaStream_t stream);
void nvte_scaled_situglu(NVTETensor input, NVTETensor row_factors, NVTETensor output, float beta1,
                         float beta2, int64_t gate_interleave, cudaStream_t stream);
void nvte_scaled_clamped_swiglu(NVTETensor input, NVTETensor row_factors, NVTETensor output,
                                float limit, float alpha, float offset, int64_t gate_interleave,
                                cudaStream_t stream);

/* The output receives the gradient of the input and, unless it is null, row_factors_grad receives
 * that of the factors, in any of their types. */
void nvte_scaled_dsrelu(NVTETensor grad, NVTETensor input, NVTETensor row_factors,
                        NVTETensor output, NVTETensor row_factors_grad, cudaStream_t stream);
void nvte_scaled_dswiglu(NVTETensor grad, NVTETensor input, NVTETensor row_factors,
                         NVTETensor output, NVTETensor row_factors_grad, int64_t gate_interleave,
                         cudaStream_t stream);
void nvte_scaled_dsituglu(NVTETensor grad, NVTETensor input, NVTETensor row_factors,
                          NVTETensor output, NVTETensor row_factors_grad, float beta1, float beta2,
                          int64_t gate_interleave, cudaStream_t stream);
void nvte_scaled_clamped_dswiglu(NVTETensor grad, NVTETensor input, NVTETensor row_factors,
                                 NVTETensor output, NVTETensor row_factors_grad, float limit,
                                 float alpha, float offset, int64_t gate_interleave,
                                 cudaStream_t stream);

/* ---- Norms ---- */

/* The output, quantized or not, receives (input - mean) * rstd * weight + bias, where RMSNorm has
 * no mean and no bias. If zero_centered is set, 1 is added to the weight. The weight and the bias
 * are N values of one float type. mean and rstd, which is 1 / sqrt(variance + eps), receive M
 * float32.
 *
 * As in TransformerEngine, compact MXFP8 scales are written with no padding between their rows,
 * whatever their label says. That matters if N is no multiple of 128: then give them their unpadded
 * shape, so that later calls read them right, or use mxcast_norm.
 *
 * If the workspace is empty or has a null pointer, the call only sets its shape and type: allocate
 * that much, set the pointer, and call again. multiprocessors is unused. */
void nvte_rmsnorm_fwd(NVTETensor input, NVTETensor weight, float eps, NVTETensor output,
                      NVTETensor rstd, NVTETensor workspace, int multiprocessors,
                      bool zero_centered, cudaStream_t stream);
void nvte_layernorm_fwd(NVTETensor input, NVTETensor weight, NVTETensor bias, float eps,
                        NVTETensor output, NVTETensor mean, NVTETensor rstd, NVTETensor workspace,
                        int multiprocessors, bool zero_centered, cudaStream_t stream);

/* It has no effect, as in TransformerEngine without cuDNN: the 1 is always added in float32. */
void nvte_enable_zero_centered_gamma_in_weight_dtype(bool enabled);

/* ---- The random Hadamard transform ---- */

/* It runs down the columns of a bfloat16 input, 16 rows at a time. Bit i of transposed_mask negates
 * the i-th of them; mask is unused. This call stores the result as unquantized [N, M] data. */
void nvte_hadamard_transform(NVTETensor input, NVTETensor output, int mask, int transposed_mask,
                             cudaStream_t stream);

/* Overwrites the amax with that of the input, and the columnwise amax with that of the
 * transform. */
void nvte_hadamard_transform_amax(NVTETensor input, NVTETensor output, int mask,
                                  int transposed_mask, cudaStream_t stream);

/* An NVFP4 cast whose columnwise copy is transformed. hadamard_matrix is the bfloat16 [16, 16]
 * Hadamard matrix, with each row times 0.25 or -0.25. */
void nvte_quantize_with_hadamard_transform(NVTETensor input, NVTETensor output,
                                           NVTETensor hadamard_matrix,
                                           NVTEQuantizationConfig config, cudaStream_t stream);

/* That copy alone, in the output's rowwise data and scales, and relative to its rowwise amax. */
void nvte_hadamard_transform_cast_fusion_columnwise(NVTETensor input, NVTETensor output,
                                                    NVTETensor hadamard_matrix,
                                                    NVTEQuantizationConfig config,
                                                    cudaStream_t stream);

/* ---- Arrays of tensors ---- */

/* Each is its single-tensor call for every pair in turn, once all pairs have proved valid. */
void nvte_multi_tensor_quantize(const NVTETensor *inputs, NVTETensor *outputs,
                                NVTEQuantizationConfig config, size_t count, cudaStream_t stream);
void nvte_multi_tensor_swizzle_scaling_factors(const NVTETensor *inputs, NVTETensor *outputs,
                                               size_t count, cudaStream_t stream);
void nvte_multi_tensor_unswizzle_scaling_factors(const NVTETensor *inputs, NVTETensor *outputs,
                                                 size_t count, cudaStream_t stream);

/* Accepts scales of any shape that holds them. */
void nvte_multi_tensor_swizzle_scaling_factors_unchecked(const NVTETensor *inputs,
                                                         NVTETensor *outputs, size_t count,
                                                         cudaStream_t stream);

/* In these three, outputs[i] belongs to the next splits[i] rows of the input; splits is on the
 * host. The first overwrites both amaxes of each output with that of its rows, the second writes
 * the amaxes of row-scaled NVFP4, and the third casts. An amax with a null pointer is left out. */
void nvte_group_amax(NVTETensor input, NVTETensor *outputs, const size_t *splits, size_t count,
                     cudaStream_t stream);
void nvte_group_nvfp4_compute_amax(NVTETensor input, NVTETensor *outputs, const size_t *splits,
                                   size_t count, cudaStream_t stream);
void nvte_group_nvfp4_quantize_with_amax(NVTETensor input, NVTETensor *outputs,
                                         const size_t *splits, size_t count,
                                         NVTEQuantizationConfig config, cudaStream_t stream);

/* The Hadamard calls for such splits, each a multiple of 16. The workspace is unused. */
void nvte_group_hadamard_transform_amax(NVTETensor input, NVTETensor *outputs, const size_t *splits,
                                        size_t count, int mask, int transposed_mask,
                                        cudaStream_t stream);
void nvte_group_hadamard_transform_cast_fusion(NVTETensor input, NVTETensor *outputs,
                                               NVTETensor hadamard_matrix, const size_t *splits,
                                               size_t count, NVTEQuantizationConfig config,
                                               NVTETensor workspace, cudaStream_t stream);
void nvte_group_hadamard_transform_cast_fusion_columnwise(NVTETensor input, NVTETensor *outputs,
                                                          NVTETensor hadamard_matrix,
                                                          const size_t *splits, size_t count,
                                                          NVTEQuantizationConfig config,
                                                          cudaStream_t stream);

/* ---- Grouped tensors ---- */

/* A group is count matrices that lie back to back. Its logical shape is [all rows, N] if they have
 * one width, [M, all columns] if only their widths vary, and [1, all elements] otherwise. Sizes
 * that vary are multiples of 128, and live beside the data: the host does not read those on a
 * GPU. The logical shape may have rows to spare after the last member, and no call touches those.
 * If the scales have room for fewer rows, the group ends there. */
NVTEGroupedTensor nvte_create_grouped_tensor(NVTEScalingMode mode, size_t count,
                                             NVTEShape logical_shape);
void nvte_destroy_grouped_tensor(NVTEGroupedTensor tensor);
void nvte_set_grouped_tensor_param(NVTEGroupedTensor tensor, NVTEGroupedTensorParam param,
                                   const void *buffer, size_t size);
void nvte_get_grouped_tensor_param(NVTEGroupedTensor tensor, NVTEGroupedTensorParam param,
                                   void *buffer, size_t size, size_t *written);
size_t nvte_grouped_tensor_num_tensors(NVTEGroupedTensor tensor);
NVTEDType nvte_grouped_tensor_type(NVTEGroupedTensor tensor);
NVTEScalingMode nvte_grouped_tensor_scaling_mode(NVTEGroupedTensor tensor);
NVTEShape nvte_get_grouped_tensor_logical_shape(NVTEGroupedTensor tensor);

/* The calls above, for every member at once. These take the members' sizes from the output, and
 * their dbias is [count, N]. */
void nvte_group_quantize(NVTEGroupedTensor input, NVTEGroupedTensor output,
                         NVTEQuantizationConfig config, cudaStream_t stream);
void nvte_group_gelu(NVTEGroupedTensor input, NVTEGroupedTensor output, cudaStream_t stream);
void nvte_group_silu(NVTEGroupedTensor input, NVTEGroupedTensor output, cudaStream_t stream);
void nvte_group_relu(NVTEGroupedTensor input, NVTEGroupedTensor output, cudaStream_t stream);
void nvte_group_qgelu(NVTEGroupedTensor input, NVTEGroupedTensor output, cudaStream_t stream);
void nvte_group_srelu(NVTEGroupedTensor input, NVTEGroupedTensor output, cudaStream_t stream);
void nvte_group_dgelu(NVTEGroupedTensor grad, NVTEGroupedTensor input, NVTEGroupedTensor output,
                      cudaStream_t stream);
void nvte_group_dsilu(NVTEGroupedTensor grad, NVTEGroupedTensor input, NVTEGroupedTensor output,
                      cudaStream_t stream);
void nvte_group_drelu(NVTEGroupedTensor grad, NVTEGroupedTensor input, NVTEGroupedTensor output,
                      cudaStream_t stream);
void nvte_group_dqgelu(NVTEGroupedTensor grad, NVTEGroupedTensor input, NVTEGroupedTensor output,
                       cudaStream_t stream);
void nvte_group_dsrelu(NVTEGroupedTensor grad, NVTEGroupedTensor input, NVTEGroupedTensor output,
                       cudaStream_t stream);
void nvte_group_quantize_dbias(NVTEGroupedTensor input, NVTEGroupedTensor output,
                               NVTEGroupedTensor dbias, NVTETensor workspace,
                               NVTEQuantizationConfig config, cudaStream_t stream);
void nvte_group_quantize_dbias_dgelu(NVTEGroupedTensor grad, NVTEGroupedTensor input,
                                     NVTEGroupedTensor output, NVTEGroupedTensor dbias,
                                     NVTETensor workspace, cudaStream_t stream);
void nvte_group_quantize_dbias_dsilu(NVTEGroupedTensor grad, NVTEGroupedTensor input,
                                     NVTEGroupedTensor output, NVTEGroupedTensor dbias,
                                     NVTETensor workspace, cudaStream_t stream);
void nvte_group_quantize_dbias_drelu(NVTEGroupedTensor grad, NVTEGroupedTensor input,
                                     NVTEGroupedTensor output, NVTEGroupedTensor dbias,
                                     NVTETensor workspace, cudaStream_t stream);
void nvte_group_quantize_dbias_dqgelu(NVTEGroupedTensor grad, NVTEGroupedTensor input,
                                      NVTEGroupedTensor output, NVTEGroupedTensor dbias,
                                      NVTETensor workspace, cudaStream_t stream);
void nvte_group_quantize_dbias_dsrelu(NVTEGroupedTensor grad, NVTEGroupedTensor input,
                                      NVTEGroupedTensor output, NVTEGroupedTensor dbias,
                                      NVTETensor workspace, cudaStream_t stream);

/* row_factors has a factor for each row of the whole, and may be longer. */
void nvte_group_scaled_swiglu(NVTEGroupedTensor input, NVTETensor row_factors,
                              NVTEGroupedTensor output, cudaStream_t stream);
void nvte_group_scaled_clamped_swiglu(NVTEGroupedTensor input, NVTETensor row_factors,
                                      NVTEGroupedTensor output, float limit, float alpha,
                                      float offset, cudaStream_t stream);

/* These take the sizes from the input. To the swizzles, sizes that vary may be any numbers.
 *
 * MXFP8 members of one shape whose rows are no multiple of 128 are cast as one tall matrix, with no
 * padding between their scales. The swizzle takes such members as padded if the scales have that
 * length, and each one's columnwise blocks as its own. So to swizzle after a cast, first call
 * mxcast_set_group_align on the cast's output, which then pads each member. */
void nvte_group_dequantize(NVTEGroupedTensor input, NVTEGroupedTensor output, cudaStream_t stream);
void nvte_swizzle_grouped_scaling_factors(NVTEGroupedTensor input, NVTEGroupedTensor output,
                                          cudaStream_t stream);
void nvte_unswizzle_grouped_scaling_factors(NVTEGroupedTensor input, NVTEGroupedTensor output,
                                            cudaStream_t stream);

/* These take them from the output if it has them, else from the input. The second call writes the
 * columnwise amaxes too. */
void nvte_group_compute_amax_with_config(NVTEGroupedTensor input, NVTEGroupedTensor output,
                                         NVTEQuantizationConfig config, cudaStream_t stream);
void nvte_group_amax_graph_safe(NVTEGroupedTensor input, NVTEGroupedTensor output,
                                cudaStream_t stream);

/* nvte_hadamard_transform_amax and nvte_quantize_with_hadamard_transform, for every member at once.
 * The workspace is unused. */
void nvte_group_hadamard_transform_amax_graph_safe(NVTEGroupedTensor input,
                                                   NVTEGroupedTensor output, int mask,
                                                   int transposed_mask, cudaStream_t stream);
void nvte_group_hadamard_transform_cast_fusion_graph_safe(
    NVTEGroupedTensor input, NVTEGroupedTensor output, NVTETensor hadamard_matrix,
    NVTEQuantizationConfig config, NVTETensor workspace, cudaStream_t stream);

/* Prepares a rowwise MXFP8 input with compact scales for a grouped GEMM. The output receives the
 * columnwise E4M3 cast of each member's decoded values with its swizzled scales, and a swizzled
 * copy of the rowwise scales; its kNVTEWithGEMMSwizzledScales is set. Unless dequantized is null,
 * it receives those values. offsets is as a group's kNVTEGroupedTensorOffsets, and no row after the
 * last member is touched. M, N and the members' rows are multiples of 128. The config is unused. */
void nvte_group_requantize(NVTETensor input, NVTETensor output, NVTETensor offsets,
                           NVTETensor dequantized, NVTEQuantizationConfig config,
                           cudaStream_t stream);

/* offsets[i] = stride * (sizes[0] + ... + sizes[i - 1]), for i from 0 to count. */
void nvte_splits_to_offsets(const int64_t *sizes, int64_t *offsets, size_t count, int64_t stride,
                            cudaStream_t stream);

/* The same for sizes first_dims[i] * last_dims[i]. Here and below, tensors are int32 or int64. */
void nvte_splits_to_offsets_2d(NVTETensor first_dims, NVTETensor last_dims, NVTETensor offsets,
                               cudaStream_t stream);

/* Several offset arrays at once. outputs[k] omits the first zero unless leading_zero[k] is set. */
void nvte_splits_to_offsets_multi(NVTETensor sizes, NVTETensor *outputs, const int64_t *strides,
                                  const int *leading_zero, size_t count, cudaStream_t stream);

/* ---- Registered kernels ---- */

/* Both are mxcast_set_jit_enabled. */
void nvte_set_cutedsl_backend(int enabled);
void nvte_set_cutedsl_quant_backend(int enabled);

/* Whether this library can reach kernels that were registered through TVM-FFI. */
int nvte_is_cutedsl_backend_built(void);

#ifdef __cplusplus
}
#endif

#endif /* MXCAST_NVTE_H_ */

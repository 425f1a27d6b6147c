/* The functions of nvte.h, returning a status where those throw.
 *
 * mxcast_NAME takes the arguments of nvte_NAME. If that returns a value, the twin stores it through
 * one more argument, on success only. */

#ifndef MXCAST_STATUS_H_
#define MXCAST_STATUS_H_

#include "types.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum mxcast_status {
  MXCAST_OK = 0,
  MXCAST_ERROR_TYPE = 1,        /* an argument has the wrong element type */
  MXCAST_ERROR_VALUE = 2,       /* a wrong handle, shape, device or value, or options that clash */
  MXCAST_ERROR_UNAVAILABLE = 3, /* the CUDA driver or NVRTC is not installed */
  MXCAST_ERROR_CUDA = 4,        /* one of them reported a failure */
  MXCAST_ERROR_INTERRUPTED = 5, /* the user stopped a backend that was building a kernel */
  MXCAST_ERROR_INTERNAL = 6     /* a bug in mxcast */
} mxcast_status;

/* The message of this thread's last failure, valid until its next one. It is empty at first. */
const char *mxcast_last_error(void);

/* ---- Tensors ---- */

mxcast_status mxcast_create_tensor(NVTEScalingMode mode, NVTETensor *result);
mxcast_status mxcast_create_tensors(NVTEScalingMode mode, NVTETensor *tensors, size_t count);
mxcast_status mxcast_destroy_tensor(NVTETensor tensor);
mxcast_status mxcast_destroy_tensors(NVTETensor *tensors, size_t count);
mxcast_status mxcast_tensor_pack_create(NVTETensorPack *pack);
mxcast_status mxcast_tensor_pack_destroy(NVTETensorPack *pack);
mxcast_status mxcast_make_shape(const size_t *sizes, size_t ndim, NVTEShape *result);
mxcast_status mxcast_set_tensor_param_v2(NVTETensor tensor, NVTETensorParam param,
                                         const void *buffer, size_t size);
mxcast_status mxcast_get_tensor_param_v2(NVTETensor tensor, NVTETensorParam param, void *buffer,
                                         size_t size, size_t *written);
mxcast_status mxcast_set_tensor_param(NVTETensor *tensor, NVTETensorParam param,
                                      const NVTEBasicTensor *value);
mxcast_status mxcast_get_tensor_param(NVTETensor tensor, NVTETensorParam param,
                                      NVTEBasicTensor *result);
mxcast_status mxcast_tensor_data(NVTETensor tensor, void **result);
mxcast_status mxcast_tensor_columnwise_data(NVTETensor tensor, void **result);
mxcast_status mxcast_tensor_amax(NVTETensor tensor, float **result);
mxcast_status mxcast_tensor_scale(NVTETensor tensor, float **result);
mxcast_status mxcast_tensor_scale_inv(NVTETensor tensor, float **result);
mxcast_status mxcast_tensor_shape(NVTETensor tensor, NVTEShape *result);
mxcast_status mxcast_tensor_ndims(NVTETensor tensor, size_t *result);
mxcast_status mxcast_tensor_numel(NVTETensor tensor, size_t *result);
mxcast_status mxcast_tensor_size(NVTETensor tensor, size_t dim, size_t *result);
mxcast_status mxcast_tensor_columnwise_shape(NVTETensor tensor, NVTEShape *result);
mxcast_status mxcast_tensor_scale_inv_shape(NVTETensor tensor, NVTEShape *result);
mxcast_status mxcast_tensor_type(NVTETensor tensor, NVTEDType *result);
mxcast_status mxcast_tensor_element_size(NVTETensor tensor, size_t *result);
mxcast_status mxcast_tensor_element_size_bits(NVTETensor tensor, size_t *result);
mxcast_status mxcast_tensor_size_bytes(NVTETensor tensor, size_t *result);
mxcast_status mxcast_tensor_scaling_mode(NVTETensor tensor, NVTEScalingMode *result);
mxcast_status mxcast_zero_tensor(NVTETensor tensor, cudaStream_t stream);

/* ---- Configs ---- */

mxcast_status mxcast_create_quantization_config(NVTEQuantizationConfig *result);
mxcast_status mxcast_destroy_quantization_config(NVTEQuantizationConfig config);
mxcast_status mxcast_set_quantization_config_attribute(NVTEQuantizationConfig config,
                                                       NVTEQuantizationConfigAttribute attribute,
                                                       const void *buffer, size_t size);
mxcast_status mxcast_get_quantization_config_attribute(NVTEQuantizationConfig config,
                                                       NVTEQuantizationConfigAttribute attribute,
                                                       void *buffer, size_t size, size_t *written);

/* ---- Casts ---- */

mxcast_status mxcast_quantize(NVTETensor input, NVTETensor output, cudaStream_t stream);
mxcast_status mxcast_quantize_v2(NVTETensor input, NVTETensor output, NVTEQuantizationConfig config,
                                 cudaStream_t stream);
mxcast_status mxcast_quantize_noop(NVTETensor input, NVTETensor output, NVTETensor noop,
                                   cudaStream_t stream);
mxcast_status mxcast_dequantize(NVTETensor input, NVTETensor output, cudaStream_t stream);
mxcast_status mxcast_compute_amax(NVTETensor input, NVTETensor output, cudaStream_t stream);
mxcast_status mxcast_compute_amax_with_config(NVTETensor input, NVTETensor output,
                                              NVTEQuantizationConfig config, cudaStream_t stream);
mxcast_status mxcast_swizzle_scaling_factors(NVTETensor input, NVTETensor output,
                                             cudaStream_t stream);
mxcast_status mxcast_unswizzle_scaling_factors(NVTETensor input, NVTETensor output,
                                               cudaStream_t stream);

/* ---- Activations and dbias ---- */

mxcast_status mxcast_gelu(NVTETensor input, NVTETensor output, cudaStream_t stream);
mxcast_status mxcast_silu(NVTETensor input, NVTETensor output, cudaStream_t stream);
mxcast_status mxcast_relu(NVTETensor input, NVTETensor output, cudaStream_t stream);
mxcast_status mxcast_qgelu(NVTETensor input, NVTETensor output, cudaStream_t stream);
mxcast_status mxcast_srelu(NVTETensor input, NVTETensor output, cudaStream_t stream);
mxcast_status mxcast_dgelu(NVTETensor grad, NVTETensor input, NVTETensor output,
                           cudaStream_t stream);
mxcast_status mxcast_dsilu(NVTETensor grad, NVTETensor input, NVTETensor output,
                           cudaStream_t stream);
mxcast_status mxcast_drelu(NVTETensor grad, NVTETensor input, NVTETensor output,
                           cudaStream_t stream);
mxcast_status mxcast_dqgelu(NVTETensor grad, NVTETensor input, NVTETensor output,
                            cudaStream_t stream);
mxcast_status mxcast_dsrelu(NVTETensor grad, NVTETensor input, NVTETensor output,
                            cudaStream_t stream);
mxcast_status mxcast_quantize_dbias(NVTETensor input, NVTETensor output, NVTETensor dbias,
                                    NVTETensor workspace, cudaStream_t stream);
mxcast_status mxcast_quantize_dbias_dgelu(NVTETensor grad, NVTETensor input, NVTETensor output,
                                          NVTETensor dbias, NVTETensor workspace,
                                          cudaStream_t stream);
mxcast_status mxcast_quantize_dbias_dsilu(NVTETensor grad, NVTETensor input, NVTETensor output,
                                          NVTETensor dbias, NVTETensor workspace,
                                          cudaStream_t stream);
mxcast_status mxcast_quantize_dbias_drelu(NVTETensor grad, NVTETensor input, NVTETensor output,
                                          NVTETensor dbias, NVTETensor workspace,
                                          cudaStream_t stream);
mxcast_status mxcast_quantize_dbias_dqgelu(NVTETensor grad, NVTETensor input, NVTETensor output,
                                           NVTETensor dbias, NVTETensor workspace,
                                           cudaStream_t stream);
mxcast_status mxcast_quantize_dbias_dsrelu(NVTETensor grad, NVTETensor input, NVTETensor output,
                                           NVTETensor dbias, NVTETensor workspace,
                                           cudaStream_t stream);
mxcast_status mxcast_glu(NVTETensor input, NVTETensor output, cudaStream_t stream);
mxcast_status mxcast_geglu(NVTETensor input, NVTETensor output, cudaStream_t stream);
mxcast_status mxcast_swiglu(NVTETensor input, NVTETensor output, cudaStream_t stream);
mxcast_status mxcast_reglu(NVTETensor input, NVTETensor output, cudaStream_t stream);
mxcast_status mxcast_qgeglu(NVTETensor input, NVTETensor output, cudaStream_t stream);
mxcast_status mxcast_sreglu(NVTETensor input, NVTETensor output, cudaStream_t stream);
mxcast_status mxcast_situglu(NVTETensor input, NVTETensor output, float beta1, float beta2,
                             cudaStream_t stream);
mxcast_status mxcast_dglu(NVTETensor grad, NVTETensor input, NVTETensor output,
                          cudaStream_t stream);
mxcast_status mxcast_dgeglu(NVTETensor grad, NVTETensor input, NVTETensor output,
                            cudaStream_t stream);
mxcast_status mxcast_dswiglu(NVTETensor grad, NVTETensor input, NVTETensor output,
                             cudaStream_t stream);
mxcast_status mxcast_dreglu(NVTETensor grad, NVTETensor input, NVTETensor output,
                            cudaStream_t stream);
mxcast_status mxcast_dqgeglu(NVTETensor grad, NVTETensor input, NVTETensor output,
                             cudaStream_t stream);
mxcast_status mxcast_dsreglu(NVTETensor grad, NVTETensor input, NVTETensor output,
                             cudaStream_t stream);
mxcast_status mxcast_dsituglu(NVTETensor grad, NVTETensor input, NVTETensor output, float beta1,
                              float beta2, cudaStream_t stream);
mxcast_status mxcast_clamped_swiglu(NVTETensor input, NVTETensor output, float limit, float alpha,
                                    cudaStream_t stream);
mxcast_status mxcast_clamped_dswiglu(NVTETensor grad, NVTETensor input, NVTETensor output,
                                     float limit, float alpha, cudaStream_t stream);
mxcast_status mxcast_clamped_swiglu_v2(NVTETensor input, NVTETensor output, float limit,
                                       float alpha, float offset, cudaStream_t stream);
mxcast_status mxcast_clamped_dswiglu_v2(NVTETensor grad, NVTETensor input, NVTETensor output,
                                        float limit, float alpha, float offset,
                                        cudaStream_t stream);

/* ---- Activations with a factor for each row ---- */

mxcast_status mxcast_scaled_srelu(NVTETensor input, NVTETensor row_factors, NVTETensor output,
                                  cudaStream_t stream);
mxcast_status mxcast_scaled_swiglu(NVTETensor input, NVTETensor row_factors, NVTETensor output,
                                   int64_t gate_interleave, cudaStream_t stream);
mxcast_status mxcast_scaled_situglu(NVTETensor input, NVTETensor row_factors, NVTETensor output,
                                    float beta1, float beta2, int64_t gate_interleave,
                                    cudaStream_t stream);
mxcast_status mxcast_scaled_clamped_swiglu(NVTETensor input, NVTETensor row_factors,
                                           NVTETensor output, float limit, float alpha,
                                           float offset, int64_t gate_interleave,
                                           cudaStream_t stream);
mxcast_status mxcast_scaled_dsrelu(NVTETensor grad, NVTETensor input, NVTETensor row_factors,
                                   NVTETensor output, NVTETensor row_factors_grad,
                                   cudaStream_t stream);
mxcast_status mxcast_scaled_dswiglu(NVTETensor grad, NVTETensor input, NVTETensor row_factors,
                                    NVTETensor output, NVTETensor row_factors_grad,
                                    int64_t gate_interleave, cudaStream_t stream);
mxcast_status mxcast_scaled_dsituglu(NVTETensor grad, NVTETensor input, NVTETensor row_factors,
                                     NVTETensor output, NVTETensor row_factors_grad, float beta1,
                                     float beta2, int64_t gate_interleave, cudaStream_t stream);
mxcast_status mxcast_scaled_clamped_dswiglu(NVTETensor grad, NVTETensor input,
                                            NVTETensor row_factors, NVTETensor output,
                                            NVTETensor row_factors_grad, float limit, float alpha,
                                            float offset, int64_t gate_interleave,
                                            cudaStream_t stream);

/* ---- Norms ---- */

mxcast_status mxcast_rmsnorm_fwd(NVTETensor input, NVTETensor weight, float eps, NVTETensor output,
                                 NVTETensor rstd, NVTETensor workspace, int multiprocessors,
                                 bool zero_centered, cudaStream_t stream);
mxcast_status mxcast_layernorm_fwd(NVTETensor input, NVTETensor weight, NVTETensor bias, float eps,
                                   NVTETensor output, NVTETensor mean, NVTETensor rstd,
                                   NVTETensor workspace, int multiprocessors, bool zero_centered,
                                   cudaStream_t stream);

/* ---- The random Hadamard transform ---- */

mxcast_status mxcast_hadamard_transform(NVTETensor input, NVTETensor output, int mask,
                                        int transposed_mask, cudaStream_t stream);
mxcast_status mxcast_hadamard_transform_amax(NVTETensor input, NVTETensor output, int mask,
                                             int transposed_mask, cudaStream_t stream);
mxcast_status mxcast_quantize_with_hadamard_transform(NVTETensor input, NVTETensor output,
                                                      NVTETensor hadamard_matrix,
                                                      NVTEQuantizationConfig config,
                                                      cudaStream_t stream);
mxcast_status mxcast_hadamard_transform_cast_fusion_columnwise(NVTETensor input, NVTETensor output,
                                                               NVTETensor hadamard_matrix,
                                                               NVTEQuantizationConfig config,
                                                               cudaStream_t stream);

/* ---- Arrays of tensors ---- */

mxcast_status mxcast_multi_tensor_quantize(const NVTETensor *inputs, NVTETensor *outputs,
                                           NVTEQuantizationConfig config, size_t count,
                                           cudaStream_t stream);
mxcast_status mxcast_multi_tensor_swizzle_scaling_factors(const NVTETensor *inputs,
                                                          NVTETensor *outputs, size_t count,
                                                          cudaStream_t stream);
mxcast_status mxcast_multi_tensor_unswizzle_scaling_factors(const NVTETensor *inputs,
                                                            NVTETensor *outputs, size_t count,
                                                            cudaStream_t stream);
mxcast_status mxcast_multi_tensor_swizzle_scaling_factors_unchecked(const NVTETensor *inputs,
                                                                    NVTETensor *outputs,
                                                                    size_t count,
                                                                    cudaStream_t stream);
mxcast_status mxcast_group_amax(NVTETensor input, NVTETensor *outputs, const size_t *splits,
                                size_t count, cudaStream_t stream);
mxcast_status mxcast_group_nvfp4_compute_amax(NVTETensor input, NVTETensor *outputs,
                                              const size_t *splits, size_t count,
                                              cudaStream_t stream);
mxcast_status mxcast_group_nvfp4_quantize_with_amax(NVTETensor input, NVTETensor *outputs,
                                                    const size_t *splits, size_t count,
                                                    NVTEQuantizationConfig config,
                                                    cudaStream_t stream);
mxcast_status mxcast_group_hadamard_transform_amax(NVTETensor input, NVTETensor *outputs,
                                                   const size_t *splits, size_t count, int mask,
                                                   int transposed_mask, cudaStream_t stream);
mxcast_status mxcast_group_hadamard_transform_cast_fusion(
    NVTETensor input, NVTETensor *outputs, NVTETensor hadamard_matrix, const size_t *splits,
    size_t count, NVTEQuantizationConfig config, NVTETensor workspace, cudaStream_t stream);
mxcast_status mxcast_group_hadamard_transform_cast_fusion_columnwise(
    NVTETensor input, NVTETensor *outputs, NVTETensor hadamard_matrix, const size_t *splits,
    size_t count, NVTEQuantizationConfig config, cudaStream_t stream);

/* ---- Grouped tensors ---- */

mxcast_status mxcast_create_grouped_tensor(NVTEScalingMode mode, size_t count,
                                           NVTEShape logical_shape, NVTEGroupedTensor *result);
mxcast_status mxcast_destroy_grouped_tensor(NVTEGroupedTensor tensor);
mxcast_status mxcast_set_grouped_tensor_param(NVTEGroupedTensor tensor,
                                              NVTEGroupedTensorParam param, const void *buffer,
                                              size_t size);
mxcast_status mxcast_get_grouped_tensor_param(NVTEGroupedTensor tensor,
                                              NVTEGroupedTensorParam param, void *buffer,
                                              size_t size, size_t *written);
mxcast_status mxcast_grouped_tensor_num_tensors(NVTEGroupedTensor tensor, size_t *result);
mxcast_status mxcast_grouped_tensor_type(NVTEGroupedTensor tensor, NVTEDType *result);
mxcast_status mxcast_grouped_tensor_scaling_mode(NVTEGroupedTensor tensor, NVTEScalingMode *result);
mxcast_status mxcast_get_grouped_tensor_logical_shape(NVTEGroupedTensor tensor, NVTEShape *result);
mxcast_status mxcast_group_quantize(NVTEGroupedTensor input, NVTEGroupedTensor output,
                                    NVTEQuantizationConfig config, cudaStream_t stream);
mxcast_status mxcast_group_gelu(NVTEGroupedTensor input, NVTEGroupedTensor output,
                                cudaStream_t stream);
mxcast_status mxcast_group_silu(NVTEGroupedTensor input, NVTEGroupedTensor output,
                                cudaStream_t stream);
mxcast_status mxcast_group_relu(NVTEGroupedTensor input, NVTEGroupedTensor output,
                                cudaStream_t stream);
mxcast_status mxcast_group_qgelu(NVTEGroupedTensor input, NVTEGroupedTensor output,
                                 cudaStream_t stream);
mxcast_status mxcast_group_srelu(NVTEGroupedTensor input, NVTEGroupedTensor output,
                                 cudaStream_t stream);
mxcast_status mxcast_group_dgelu(NVTEGroupedTensor grad, NVTEGroupedTensor input,
                                 NVTEGroupedTensor output, cudaStream_t stream);
mxcast_status mxcast_group_dsilu(NVTEGroupedTensor grad, NVTEGroupedTensor input,
                                 NVTEGroupedTensor output, cudaStream_t stream);
mxcast_status mxcast_group_drelu(NVTEGroupedTensor grad, NVTEGroupedTensor input,
                                 NVTEGroupedTensor output, cudaStream_t stream);
mxcast_status mxcast_group_dqgelu(NVTEGroupedTensor grad, NVTEGroupedTensor input,
                                  NVTEGroupedTensor output, cudaStream_t stream);
mxcast_status mxcast_group_dsrelu(NVTEGroupedTensor grad, NVTEGroupedTensor input,
                                  NVTEGroupedTensor output, cudaStream_t stream);
mxcast_status mxcast_group_quantize_dbias(NVTEGroupedTensor input, NVTEGroupedTensor output,
                                          NVTEGroupedTensor dbias, NVTETensor workspace,
                                          NVTEQuantizationConfig config, cudaStream_t stream);
mxcast_status mxcast_group_quantize_dbias_dgelu(NVTEGroupedTensor grad, NVTEGroupedTensor input,
                                                NVTEGroupedTensor output, NVTEGroupedTensor dbias,
                                                NVTETensor workspace, cudaStream_t stream);
mxcast_status mxcast_group_quantize_dbias_dsilu(NVTEGroupedTensor grad, NVTEGroupedTensor input,
                                                NVTEGroupedTensor output, NVTEGroupedTensor dbias,
                                                NVTETensor workspace, cudaStream_t stream);
mxcast_status mxcast_group_quantize_dbias_drelu(NVTEGroupedTensor grad, NVTEGroupedTensor input,
                                                NVTEGroupedTensor output, NVTEGroupedTensor dbias,
                                                NVTETensor workspace, cudaStream_t stream);
mxcast_status mxcast_group_quantize_dbias_dqgelu(NVTEGroupedTensor grad, NVTEGroupedTensor input,
                                                 NVTEGroupedTensor output, NVTEGroupedTensor dbias,
                                                 NVTETensor workspace, cudaStream_t stream);
mxcast_status mxcast_group_quantize_dbias_dsrelu(NVTEGroupedTensor grad, NVTEGroupedTensor input,
                                                 NVTEGroupedTensor output, NVTEGroupedTensor dbias,
                                                 NVTETensor workspace, cudaStream_t stream);
mxcast_status mxcast_group_scaled_swiglu(NVTEGroupedTensor input, NVTETensor row_factors,
                                         NVTEGroupedTensor output, cudaStream_t stream);
mxcast_status mxcast_group_scaled_clamped_swiglu(NVTEGroupedTensor input, NVTETensor row_factors,
                                                 NVTEGroupedTensor output, float limit, float alpha,
                                                 float offset, cudaStream_t stream);
mxcast_status mxcast_group_dequantize(NVTEGroupedTensor input, NVTEGroupedTensor output,
                                      cudaStream_t stream);
mxcast_status mxcast_swizzle_grouped_scaling_factors(NVTEGroupedTensor input,
                                                     NVTEGroupedTensor output, cudaStream_t stream);
mxcast_status mxcast_unswizzle_grouped_scaling_factors(NVTEGroupedTensor input,
                                                       NVTEGroupedTensor output,
                                                       cudaStream_t stream);
mxcast_status mxcast_group_compute_amax_with_config(NVTEGroupedTensor input,
                                                    NVTEGroupedTensor output,
                                                    NVTEQuantizationConfig config,
                                                    cudaStream_t stream);
mxcast_status mxcast_group_amax_graph_safe(NVTEGroupedTensor input, NVTEGroupedTensor output,
                                           cudaStream_t stream);
mxcast_status mxcast_group_hadamard_transform_amax_graph_safe(NVTEGroupedTensor input,
                                                              NVTEGroupedTensor output, int mask,
                                                              int transposed_mask,
                                                              cudaStream_t stream);
mxcast_status mxcast_group_hadamard_transform_cast_fusion_graph_safe(
    NVTEGroupedTensor input, NVTEGroupedTensor output, NVTETensor hadamard_matrix,
    NVTEQuantizationConfig config, NVTETensor workspace, cudaStream_t stream);
mxcast_status mxcast_group_requantize(NVTETensor input, NVTETensor output, NVTETensor offsets,
                                      NVTETensor dequantized, NVTEQuantizationConfig config,
                                      cudaStream_t stream);
mxcast_status mxcast_splits_to_offsets(const int64_t *sizes, int64_t *offsets, size_t count,
                                       int64_t stride, cudaStream_t stream);
mxcast_status mxcast_splits_to_offsets_2d(NVTETensor first_dims, NVTETensor last_dims,
                                          NVTETensor offsets, cudaStream_t stream);
mxcast_status mxcast_splits_to_offsets_multi(NVTETensor sizes, NVTETensor *outputs,
                                             const int64_t *strides, const int *leading_zero,
                                             size_t count, cudaStream_t stream);

#ifdef __cplusplus
}
#endif

#endif /* MXCAST_STATUS_H_ */

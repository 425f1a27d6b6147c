#include <mxcast/mxcast.h>
#include "same.h"

SAME_VALUE(MXCAST_MXFP4_1D_SCALING, ((NVTEScalingMode)120));
SAME_FUNCTION(mxcast_version, const char *(void));
SAME_FUNCTION(mxcast_set_scale_rounding, mxcast_status (NVTEQuantizationConfig config, const char *rounding));
SAME_FUNCTION(mxcast_set_compute_amax, mxcast_status (NVTEQuantizationConfig config, int enabled));
SAME_FUNCTION(mxcast_set_activation_parameter, mxcast_status (NVTEQuantizationConfig config, const char *name, float value));
SAME_FUNCTION(mxcast_forward, mxcast_status (const char *activation, NVTETensor input, NVTETensor output, NVTEQuantizationConfig config, cudaStream_t stream));
SAME_FUNCTION(mxcast_group_forward, mxcast_status (const char *activation, NVTEGroupedTensor input, NVTEGroupedTensor output, NVTEQuantizationConfig config, cudaStream_t stream));
SAME_FUNCTION(mxcast_backward, mxcast_status (const char *activation, NVTETensor grad, NVTETensor input, NVTETensor output, NVTETensor dbias, NVTETensor workspace, NVTEQuantizationConfig config, cudaStream_t stream));
SAME_FUNCTION(mxcast_group_backward, mxcast_status (const char *activation, NVTEGroupedTensor grad, NVTEGroupedTensor input, NVTEGroupedTensor output, NVTEGroupedTensor dbias, NVTETensor workspace, NVTEQuantizationConfig config, cudaStream_t stream));

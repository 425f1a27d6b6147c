/* The types of TransformerEngine's C API, with its names, values and layouts. */

#ifndef MXCAST_TYPES_H_
#define MXCAST_TYPES_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A program that also uses TransformerEngine's own headers includes them first. */
#ifndef TRANSFORMER_ENGINE_TRANSFORMER_ENGINE_H_

/* The same type as in CUDA's headers, which may come before or after this one. */
typedef struct CUstream_st *cudaStream_t;

/* A handle describes buffers and never owns them. It may be destroyed as soon as a call returns.
 * Threads may share one while none of them changes or destroys it. */
typedef void *NVTETensor;
typedef void *NVTEGroupedTensor;
typedef void *NVTEQuantizationConfig;

typedef enum NVTEDType {
  kNVTEByte = 0,
  kNVTEInt16 = 1,
  kNVTEInt32 = 2,
  kNVTEInt64 = 3,
  kNVTEFloat32 = 4,
  kNVTEFloat16 = 5,
  kNVTEBFloat16 = 6,
  kNVTEFloat8E4M3 = 7,
  kNVTEFloat8E5M2 = 8,
  kNVTEFloat8E8M0 = 9,
  kNVTEFloat4E2M1 = 10,
  kNVTEFloat8UE5M3 = 11,
  kNVTENumTypes = 12
} NVTEDType;

typedef enum NVTEScalingMode {
  NVTE_DELAYED_TENSOR_SCALING = 0, /* every unquantized tensor */
  NVTE_MXFP8_1D_SCALING = 1,       /* with 2D blocks too */
  NVTE_BLOCK_SCALING_1D = 2,       /* not supported */
  NVTE_BLOCK_SCALING_2D = 3,       /* not supported */
  NVTE_NVFP4_1D_SCALING = 4,       /* with 2D blocks too */
  NVTE_INVALID_SCALING = 100
} NVTEScalingMode;

/* Sizes count elements, also those of FP4, which share a byte in pairs. */
typedef struct NVTEShape {
  size_t data[15];
  size_t ndim;
} NVTEShape;

/* One row-major buffer. It is unset while its pointer is null and its shape is [0]. */
typedef struct NVTEBasicTensor {
  void *data_ptr;
  NVTEDType dtype;
  NVTEShape shape;
} NVTEBasicTensor;

typedef struct NVTETensorPack {
#ifdef __cplusplus
  static const int MAX_SIZE = 10;
#endif
  NVTETensor tensors[10];
  size_t size;
} NVTETensorPack;

/* The value of a parameter is an NVTEBasicTensor, unless its comment starts with another type. */
typedef enum NVTETensorParam {
  kNVTERowwiseData = 0,            /* unquantized values, or blocks that run along rows */
  kNVTEColumnwiseData = 1,         /* blocks that run down columns; FP4 is stored transposed */
  kNVTEScale = 2,                  /* unused */
  kNVTEAmax = 3,                   /* one float32, or one per row if row-scaled */
  kNVTERowwiseScaleInv = 4,        /* the block scales of the rowwise data */
  kNVTEColumnwiseScaleInv = 5,     /* the block scales of the columnwise data */
  kNVTEColumnwiseAmax = 6,         /* NVFP4: if it is unset, kNVTEAmax serves both copies */
  kNVTEWithGEMMSwizzledScales = 7, /* uint8_t: the scales are in the order that GEMMs read */
  kNVTERowScaledNVFP4 = 8,         /* uint8_t: an amax for each row, and for each column */
  kNVTENVFP4E4M3Max = 9,           /* int: the scale bound: 256, 448, 114688, or 0 for default */
  kNVTENumTensorParams = 10
} NVTETensorParam;

/* The buffers of a group are flat, and it has an amax for each member. */
typedef enum NVTEGroupedTensorParam {
  kNVTEGroupedRowwiseData = 0,
  kNVTEGroupedColumnwiseData = 1,
  kNVTEGroupedScale = 2,
  kNVTEGroupedAmax = 3,
  kNVTEGroupedRowwiseScaleInv = 4,
  kNVTEGroupedColumnwiseScaleInv = 5,
  kNVTEGroupedColumnwiseAmax = 6,
  kNVTEGroupedFirstDims = 7,               /* the rows of each member, as int64, if they vary */
  kNVTEGroupedLastDims = 8,                /* the columns of each member, likewise */
  kNVTEGroupedTensorOffsets = 9,           /* with either: where each starts, and the last ends */
  kNVTEGroupedWithGEMMSwizzledScales = 10, /* uint8_t */
  kNVTENumGroupedTensorParams = 11
} NVTEGroupedTensorParam;

/* The value of an attribute is a uint8_t, unless its comment starts with another type.
 * All start as zero or null. */
typedef enum NVTEQuantizationConfigAttribute {
  kNVTEQuantizationConfigForcePow2Scales = 0,              /* no effect */
  kNVTEQuantizationConfigAmaxEpsilon = 1,                  /* float; no effect */
  kNVTEQuantizationConfigNoopTensor = 2,                   /* NVTETensor; see nvte_quantize_noop */
  kNVTEQuantizationConfigFloat8BlockScaleTensorFormat = 3, /* int; ignored, and reads as 2 */
  kNVTEQuantizationConfigRNGState = 4,                     /* NVTETensor: int64 seed and offset */
  kNVTEQuantizationConfigNVFP42DQuantization = 5,          /* a scale per 16 x 16 values */
  kNVTEQuantizationConfigStochasticRounding = 6,           /* NVFP4 only */
  kNVTEQuantizationConfigUseFastMath = 7,                  /* no effect */
  kNVTEQuantizationConfigNVFP44Over6Mode = 8,              /* a value of NVTENVFP44Over6Mode */
  kNVTEQuantizationConfigNVFP44Over6ErrUseFastMath = 9,    /* compare errors without dividing */
  kNVTEQuantizationConfigMXFP82DQuantization = 10,         /* a scale per 32 x 32 values */
  kNVTEQuantizationConfigNumAttributes = 11
} NVTEQuantizationConfigAttribute;

typedef enum NVTENVFP44Over6Mode {
  kNVTENVFP44Over6Disabled = 0,
  kNVTENVFP44Over6MinMAE = 1,
  kNVTENVFP44Over6MinMSE = 2
} NVTENVFP44Over6Mode;

#endif /* TRANSFORMER_ENGINE_TRANSFORMER_ENGINE_H_ */

#endif /* MXCAST_TYPES_H_ */

//! The arguments of a pass.

use bytemuck::Zeroable;
use mxcast_core::ActivationParameters;
use mxcast_core::job::{self, Epilogue, Transform};
use mxcast_core::norm::{Norm, Residual};

use super::shape::RUN;
use crate::kernel::arguments::{Address, Extent, Floats, Matrix, Side, address};
use crate::kernel::walk::Raster;

arguments! {
    TransformArguments {
        factors: Floats, gradient: Floats, second: Matrix, sum: Address, weight: Address,
        bias: Address, rstd: Address, mean: Address, eps: f32, gate_interleave: u32,
    }
    SourceArguments {
        input: Matrix, grad: Matrix, parameters: [f32; 5], aligned: u32,
        transform: TransformArguments,
    }
    HadamardSigns { matrix: Address, mask: u64 }
    RngState { data: Address, value: [u64; 2] }
    EpilogueArguments {
        rowwise: Side, columnwise: Side, signs: HadamardSigns, rng: RngState, range: [f32; 3],
        in_quads: u32, importance: Address,
    }
    PassArguments {
        extent: Extent, source: SourceArguments, epilogue: EpilogueArguments,
        amax: [Address; 2], partial_sums: Address, noop: Address, raster: Raster, cluster: u32,
        span: u32,
    }
}

impl SourceArguments {
    /// Fills in zeroed arguments, for a source that is read `width` columns to a row.
    #[inline]
    pub fn fill(&mut self, source: &job::Source, width: usize) {
        let flat = source.extent.cols_vary();
        let size = match source.transform {
            Some(Transform::Decode { .. }) => 1,
            _ => source.dtype.bytes(),
        };
        let is_aligned = |matrix: &job::Matrix| {
            matrix.data.addr().is_multiple_of(16)
                && (flat || (matrix.stride * size).is_multiple_of(16))
        };
        let mut aligned = (flat || width.is_multiple_of(RUN as usize))
            && is_aligned(&source.input)
            && source.grad.iter().all(is_aligned);
        let ActivationParameters { limit, alpha, offset, beta1, beta2, .. } = source.parameters;
        self.input = Matrix::of(source.input);
        self.grad = source.grad.map_or(Matrix::zeroed(), Matrix::of);
        self.parameters = [limit, alpha, offset, beta1, beta2];

        let to = &mut self.transform;
        to.gate_interleave = source.gate_interleave as u32;
        match source.transform {
            None => {}
            Some(Transform::Factors { values, gradient }) => {
                to.factors = Floats::of(values);
                to.gradient = gradient.map_or(Floats::zeroed(), Floats::of);
            }
            Some(Transform::Decode { scales, .. }) => to.second = Matrix::of(scales),
            Some(Transform::Norm(Norm { weight, bias, rstd, mean, eps, residual, config: _ })) => {
                (to.weight, to.bias, to.eps) = (address(weight), address(bias), eps);
                (to.rstd, to.mean) = (address(rstd), address(mean));
                if let Some(Residual { addend, sum }) = residual {
                    (to.second, to.sum) = (Matrix::of(addend), address(sum));
                    aligned &= is_aligned(&addend);
                }
                aligned &= (to.weight | to.bias | to.sum).is_multiple_of(16);
            }
        }
        self.aligned = aligned.into();
    }
}

impl EpilogueArguments {
    /// Fills in zeroed arguments.
    #[inline]
    pub fn fill(&mut self, epilogue: &Epilogue, source: &job::Source) {
        let Self { rowwise, columnwise, signs, rng, range, in_quads, importance } = self;
        match *epilogue {
            Epilogue::Nothing => {}
            Epilogue::Values { data, .. } => rowwise.data = address(data),
            Epilogue::RotatedValues { data, mask } => {
                (columnwise.data, signs.mask) = (address(data), mask.into())
            }
            Epilogue::RotatedAmax { amax, mask } => {
                (columnwise.data, signs.mask) = (address(amax), mask.into())
            }
            Epilogue::LineAmax { rows, columns } => {
                (rowwise.data, columnwise.data) = (address(rows), address(columns))
            }
            Epilogue::Blocks(ref blocks) => {
                for (from, to) in [(&blocks.rowwise, rowwise), (&blocks.columnwise, columnwise)] {
                    if let Some(from) = from {
                        *to = Side::of(from, &source.extent);
                    }
                }
                *signs = HadamardSigns {
                    matrix: address(blocks.hadamard_matrix),
                    mask: blocks.hadamard_mask.into(),
                };
                *rng = RngState { data: address(blocks.rng.data), value: blocks.rng.value };
                // A gated backward pass puts its second part wherever the first ends.
                *in_quads =
                    source.gate_columns(0, source.extent.cols / 2)[1].is_multiple_of(64).into();
                *importance = address(blocks.importance);
                let reciprocal = 1.0 / f64::from(blocks.range);
                *range = [
                    blocks.range,
                    reciprocal as f32,
                    (reciprocal - f64::from(reciprocal as f32)) as f32,
                ];
            }
        }
    }
}

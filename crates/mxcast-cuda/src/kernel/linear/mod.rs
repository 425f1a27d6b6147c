//! The kernels that multiply by a quantized weight, and what they share: `linear.cuh`.
//!
//! One configuration has a kernel for each tile. A launch picks its tile by the shapes, and loads
//! that kernel the first time.

mod mma;
mod tiles;
mod wgmma;

use std::ptr;
use std::sync::OnceLock;

use mxcast_core::config::DecodeConfig;
use mxcast_core::job::{self, GlobalAmax};
use mxcast_core::linear::{Linear, LinearConfig, Storage, Tokens};
use mxcast_core::{Direction, Float, Result, ScaleType, groups};

use self::tiles::{MMA, Problem, WGMMA};
use super::arguments::{Address, Extent, Integers, Side, address};
use super::decode::{self, DecodeShape};
use super::stub::{Stub, storage};
use crate::function::{Function, Queue};
use crate::{Context, Target};

/// The columns that a lane decodes together.
const CHUNK: usize = 32;

arguments! {
    LinearArguments {
        extent: Extent, weight: Side, counts: Integers, x: Address, x_stride: u64, bias: Address,
        output: Address, x_amax: Address, x_inverse_range: f32, x_amax_step: u32, inverse_range: f32,
        tokens: u32, aligned: u32, splits: u32,
    }
}

/// The type of the values that the kernels read. A quantized x is first decoded to bf16, which
/// holds an element times its block's scale exactly.
fn input_type(config: &LinearConfig) -> Float {
    if config.quantized_x.is_some() { Float::BF16 } else { config.dtype }
}

/// The type that the tensor cores multiply. Only E4M3 scales keep weights within f16's range.
fn operand_type(config: &LinearConfig) -> Float {
    if config.weight.scale_type == ScaleType::E4M3 { input_type(config) } else { Float::BF16 }
}

/// `wgmma` takes x as it lies in memory, so that must have the operands' type.
fn can_use_wgmma(config: &LinearConfig, target: &Target) -> bool {
    target.has_wgmma() && operand_type(config) == input_type(config)
}

/// The configuration of both kinds of kernel, with the `sizes` of a tile.
fn definitions(config: &LinearConfig, sizes: &str) -> String {
    let LinearConfig { weight, quantized_x, experts, dtype } = config;
    let storage = storage(weight.format, weight.scale_type, weight.swizzle, weight.row_scaled);
    let (input, operand) = (input_type(config), operand_type(config));
    let x_has_amax = quantized_x.is_some_and(|x| x.format.has_tensor_scale());
    format!(
        "struct Config {{
  {storage}
  using Input = {input:?};
  using Operand = {operand:?};
  using Output = {dtype:?};
  static constexpr bool EXPERTS = {experts}, X_HAS_AMAX = {x_has_amax};
  static constexpr int {sizes};
}};"
    )
}

/// Decodes the blocks of a quantized x. Its tensor scale is left for the product's epilogue.
fn block_decoder(Storage { format, scale_type, swizzle, .. }: Storage) -> DecodeConfig {
    let (direction, dtype) = (Direction::Rowwise, Float::BF16);
    DecodeConfig {
        format,
        scale_type,
        direction,
        swizzle,
        row_scaled: false,
        rotated: false,
        transpose: false,
        grouped: false,
        ragged: false,
        dtype,
    }
}

/// Every kernel that jobs of `config` can launch on `target`.
pub(super) fn stubs(config: &LinearConfig, target: &Target) -> Vec<Stub> {
    let mut stubs = Vec::from_iter(MMA.iter().map(|tile| tile.stub(config)));
    if can_use_wgmma(config, target) {
        stubs.extend(WGMMA.iter().map(|tile| tile.stub(config)));
    }
    stubs.extend(config.quantized_x.map(|x| decode::stub(&block_decoder(x))));
    stubs
}

/// The kernels of one configuration that have been needed so far.
#[derive(Debug, Default)]
pub(super) struct Kernels {
    mma: [OnceLock<Function>; MMA.len()],
    wgmma: [OnceLock<Function>; WGMMA.len()],
    decoder: OnceLock<Function>,
}

/// Threads that miss together each load their own, so none waits for another's compile.
fn loaded<'a>(
    slot: &'a OnceLock<Function>,
    context: &Context,
    stub: impl FnOnce() -> Stub,
) -> Result<&'a Function> {
    match slot.get() {
        Some(function) => Ok(function),
        None => context.function(&stub()).map(|function| slot.get_or_init(|| function)),
    }
}

impl Kernels {
    pub fn launch(&self, job: &Linear, queue: Queue) -> Result<()> {
        let mut arguments = LinearArguments {
            extent: Extent::of(&job.extent, 1),
            weight: Side::of(&job.weight, &job.extent),
            counts: Integers::of(job.counts),
            bias: address(job.bias),
            output: address(job.output),
            inverse_range: if job.config.weight.format.has_tensor_scale() {
                1.0 / job.range
            } else {
                1.0
            },
            tokens: job.tokens as u32,
            splits: 1,
            ..bytemuck::Zeroable::zeroed()
        };
        match (job.x, job.config.quantized_x) {
            (Tokens::Quantized { side, range }, Some(storage)) => {
                let cols = job.extent.cols;
                let values = queue.context.scratch(2 * job.tokens * cols, queue.stream)?;
                self.decode_blocks(job, storage, side, values.as_ptr(), queue)?;
                let GlobalAmax { data, value, .. } = side.amax;
                (arguments.x, arguments.x_stride) = (address(values.as_ptr()), cols as u64);
                (arguments.x_amax, arguments.x_amax_step) =
                    (address(data), storage.row_scaled.into());
                arguments.x_inverse_range =
                    if data.is_null() { value / range } else { 1.0 / range };
                self.multiply(job, arguments, queue)
            }
            (Tokens::Values(x), _) => {
                (arguments.x, arguments.x_stride) = (address(x.data), x.stride as u64);
                self.multiply(job, arguments, queue)
            }
            (Tokens::Quantized { .. }, None) => unreachable!("planning sets both"),
        }
    }

    fn decode_blocks(
        &self,
        job: &Linear,
        storage: Storage,
        side: job::Side,
        output: *mut u8,
        queue: Queue,
    ) -> Result<()> {
        let config = block_decoder(storage);
        let decode = job::Decode {
            config,
            extent: groups::Extent { rows: job.tokens, cols: job.extent.cols, split: None },
            side: job::Side {
                amax: GlobalAmax { data: ptr::null(), value: 1.0, is_gain: false },
                ..side
            },
            range: 1.0,
            hadamard_mask: 0,
            output,
        };
        let kernel = loaded(&self.decoder, queue.context, || decode::stub(&config))?;
        decode::launch(kernel, &DecodeShape::of(&config), &decode, queue.with_more_to_come())
    }

    fn multiply(&self, job: &Linear, mut arguments: LinearArguments, queue: Queue) -> Result<()> {
        let (config, context, gpu) = (&job.config, queue.context, queue.context.gpu());
        let problem = Problem {
            tokens: job.tokens,
            rows: job.outputs(),
            cols: job.extent.cols,
            element_bits: config.weight.format.element_bits(),
            experts: config.experts.then(|| job.extent.count()),
            multiprocessors: gpu.multiprocessors as usize,
        };
        let LinearArguments { x, x_stride, weight, .. } = arguments;
        let scales_of_chunk = (CHUNK / config.weight.format.block_size()) as u64;
        let aligned = problem.cols.is_multiple_of(CHUNK)
            && (x | (2 * x_stride) | weight.data).is_multiple_of(16)
            && (weight.scales.data | u64::from(weight.scales.stride))
                .is_multiple_of(scales_of_chunk);
        arguments.aligned = aligned.into();

        // The copy engine takes rows that exist and do not overlap, and numbers them in 31 bits.
        let can_copy = aligned
            && (1..=x_stride).contains(&(problem.cols as u64))
            && (x_stride | job.extent.rows as u64) < 1 << 31;
        if can_copy
            && gpu.clusters
            && can_use_wgmma(config, &gpu.target())
            && !tiles::prefers_mma(&problem)
        {
            let (index, splits) = tiles::choose_wgmma(&problem);
            let kernel = loaded(&self.wgmma[index], context, || WGMMA[index].stub(config))?;
            let arguments = LinearArguments { splits, ..arguments };
            WGMMA[index].launch(kernel, config.weight.format, &problem, arguments, queue)
        } else {
            let index = tiles::choose_mma(&problem);
            let kernel = loaded(&self.mma[index], context, || MMA[index].stub(config))?;
            MMA[index].launch(kernel, &problem, &arguments, queue)
        }
    }
}

//! From rowwise MXFP8 to what a grouped GEMM reads: a columnwise copy, and swizzled scales for both.

use std::ffi::c_void;
use std::num::NonZeroU32;

use mxcast::{
    Buffers, DType, Dequantize, Device, Direction, Error, Format, Groups, Quantize, Result, Stream,
    Swizzle, Tensor,
};
use mxcast_core::Checked;
use mxcast_core::groups::GRANULE;
use mxcast_core::request::{Differences, check_together};

use super::quantized::{Labels, Quantized};
use super::{Memory, Operand, Roles, run};
use crate::handles::Slot;

/// The arguments of `nvte_group_requantize`.
pub struct Requantize {
    input: Quantized,
    output: Quantized,
    offsets: Operand,
    dequantized: Option<Operand>,
}

/// Its three steps. Each reads the input, so the decoded values need no memory.
struct Steps<'a> {
    cast: Quantize<'a>,
    swizzle: Swizzle<'a>,
    decode: Option<Dequantize<'a>>,
}

impl Steps<'_> {
    /// No step may overwrite what another reads or writes.
    fn check_overlap(&self, offsets: Tensor) -> Checked {
        let Self { cast, swizzle, decode } = self;
        let inputs =
            [("x.data", cast.input.x), ("x.scale", swizzle.input), ("group_sizes", offsets)];
        let outputs = [
            ("columnwise_data", cast.output.columnwise_data),
            ("columnwise_scale", cast.output.columnwise_scale),
            ("scale", Some(swizzle.output)),
            ("out", decode.map(|decode| decode.output)),
        ];
        check_together(inputs.map(|(name, tensor)| (name, Some(tensor))), outputs)
    }
}

impl Requantize {
    pub fn new(
        input: Operand,
        output: Operand,
        offsets: Operand,
        dequantized: Option<Operand>,
    ) -> Result<Self> {
        for (operand, slot) in [(&input, Slot::RowwiseData), (&output, Slot::ColumnwiseData)] {
            if operand.parts.mode.format() != Some(Format::Mxfp8) {
                return Err(operand.parts.mode.refuse(operand.name, "this call is for MXFP8"));
            }
            if !operand.has(slot) {
                return Err(operand.missing(slot));
            }
        }
        if input.parts.swizzled {
            let name = format_args!("{}'s WithGEMMSwizzledScales flag", input.name);
            return Err(Error::value(name, 1, "this call reads compact scales"));
        }
        let (rows, cols) = input.matrix();
        if !rows.is_multiple_of(GRANULE) || !cols.is_multiple_of(GRANULE) {
            let rule = format_args!("its rows and columns must be multiples of {GRANULE}");
            return Err(Error::shape(input.name, &[rows, cols], rule));
        }
        output.check_matches(&input, (rows, cols))?;
        let (mut input, mut output) = (Quantized::new(input)?, Quantized::of_scales(output)?);
        input.recipe.columnwise = false;
        let recipe = &mut output.recipe;
        (recipe.rowwise, recipe.columnwise, recipe.swizzle) = (false, true, true);
        Ok(Self { input, output, offsets, dequantized })
    }

    pub fn run(&self, stream: impl Into<Stream>) -> Result<()> {
        let (input, output, stream) = (&self.input.operand, &self.output.operand, stream.into());
        let (steps, offsets) =
            Memory::settle(|memory| Ok((self.steps(memory)?, self.offsets.values(memory)?)))?;
        let (rows, cols) = input.matrix();
        if rows == 0 || cols == 0 {
            return Ok(());
        }
        let stride = u32::try_from(cols).ok().and_then(NonZeroU32::new).ok_or_else(|| {
            Error::shape(input.name, &[rows, cols], "it must have fewer than 2^32 columns")
        })?;
        check_offsets(&offsets, cols)?;

        with_sizes(offsets.len() - 1, offsets.device(), stream, |sizes| {
            // This writes only the sizes, so a refusal below has still changed no argument.
            run(&Differences { offsets, stride, output: sizes }, &Roles::default(), stream)?;
            let mut steps: Steps = steps;
            let groups = Some(Groups::by_rows(sizes));
            (steps.cast.input.groups, steps.swizzle.groups) = (groups, groups);
            if let Some(decode) = &mut steps.decode {
                decode.groups = groups;
            }

            let from_sizes = ("group_sizes", &self.offsets);
            let roles = |from, to, quantized| Roles {
                values: [Some(from), to, Some(from_sizes)],
                quantized,
            };
            let casting = roles(("x", input), None, Some(output));
            let swizzling = roles(("scale", input), Some(("out", output)), None);
            let decoded = self.dequantized.as_ref().map(|values| ("out", values));
            let decoding = roles(("x", input), decoded, Some(input));
            casting.plan(&steps.cast)?;
            swizzling.plan(&steps.swizzle)?;
            let all = roles(("x", input), decoded, Some(output));
            steps.check_overlap(offsets).map_err(|refusal| all.spell(refusal))?;
            if let Some(decode) = &steps.decode {
                run(decode, &decoding, stream)?;
            }
            run(&steps.cast, &casting, stream)?;
            run(&steps.swizzle, &swizzling, stream)
        })
    }

    /// The steps, before they are divided into members.
    fn steps(&self, memory: &mut Memory) -> Result<Steps<'_>> {
        let Self { input, output, .. } = self;
        // The members' scales are read as one run, so a matrix of them can have no wider rows.
        let is_matrix = input.operand.buffer(Slot::RowwiseScaleInv).shape.sizes().len() == 2;
        let labels = if is_matrix { Labels::Exact } else { Labels::AnyShape };
        let scales = input.matrix_scales(Direction::Rowwise, labels, memory)?;
        let data = input.operand.view(Slot::RowwiseData, memory)?;

        let mut cast = Quantize::new(data, output.recipe, Buffers::default());
        cast.input_scale = Some(scales);
        output.fill(&mut cast.output, Labels::AnyShape, memory)?;

        let swizzled = output.matrix_scales(Direction::Rowwise, Labels::AnyShape, memory)?;
        let swizzle =
            Swizzle::new(scales, input.recipe, Direction::Rowwise, data.matrix(), swizzled);

        let mut stored = Buffers::default();
        (stored.data, stored.scale) = (Some(data), Some(scales));
        let decode = match &self.dequantized {
            Some(values) => {
                values.check_matches(&input.operand, data.matrix())?;
                Some(Dequantize::new(stored, input.recipe, values.values(memory)?))
            }
            None => None,
        };
        Ok(Steps { cast, swizzle, decode })
    }
}

/// Checks what the sizes that follow from `offsets` cannot show. Offsets on a GPU are not read.
fn check_offsets(offsets: &Tensor, cols: usize) -> Result<()> {
    const NAME: &str = "offsets";
    if offsets.dtype() != DType::I64 {
        return Err(Error::dtype(NAME, offsets.dtype(), "it must be int64"));
    }
    if offsets.len() < 2 || offsets.data().is_null() {
        let rule = "it needs an offset for each member, and the end, and must not be null";
        return Err(Error::shape(NAME, offsets.shape(), rule));
    }
    let step = (GRANULE * cols) as i64;
    let readable = if offsets.device() == Device::Cpu { offsets.len() } else { 0 };
    let mut previous = 0;
    for index in 0..readable {
        // SAFETY: the offsets are on the host, and have this type and length.
        let found = unsafe { offsets.data().cast::<i64>().add(index).read_unaligned() };
        if found < previous || found % step != 0 || (index == 0 && found != 0) {
            let rule = format_args!("offsets rise from 0 by multiples of {GRANULE} rows of {cols}");
            return Err(Error::value(format_args!("{NAME}[{index}]"), found, rule));
        }
        previous = found;
    }
    Ok(())
}

/// Lends `work` room for `count` int64 on `device`. On a GPU it lasts until the stream has done
/// what `work` queued, and a graph can capture it.
fn with_sizes(
    count: usize,
    device: Device,
    stream: Stream,
    work: impl FnOnce(Tensor) -> Result<()>,
) -> Result<()> {
    let shape = [count];
    let Device::Cuda(ordinal) = device else {
        return work(Tensor::new_mut(&mut vec![0_i64; count], &shape)?);
    };
    let context = mxcast_cuda::gpu(ordinal)?.enter()?;
    let scratch = context.scratch(count * size_of::<i64>(), stream)?;
    let data = scratch.as_ptr().cast::<c_void>();
    // SAFETY: the scratch has that size, is on that device, and is freed in the stream's order.
    work(unsafe { Tensor::from_raw_parts(data, DType::I64, &shape, None, device)? })
}

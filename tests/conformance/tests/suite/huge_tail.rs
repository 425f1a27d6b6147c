//! Norms and ragged groups past the reach of 32-bit indices.
//!
//! A small case is run as the last rows of a huge one, whose other rows are never filled or read.

use std::cell::Cell;
use std::sync::PoisonError;

use mxcast::Format::Nvfp4;
use mxcast::{DType, Direction};
use mxcast_conformance::{
    AmaxMode, Buffer, Case, Cast, Memory, Normalizer, ScaleShape, Shape, Target, Views, check, fill,
};
use mxcast_core::Float::BF16;
use mxcast_core::NormKind;
use mxcast_core::layout::ScaleLayout;

use crate::huge::TURN;
use crate::*;

const COLS: usize = 16384;

/// Runs `cast` behind members of `leading` rows, which take the place of its first, empty ones.
fn run_behind(
    leading: &[usize],
    cast: &Cast,
    buffers: &[Buffer],
    views: &Views,
    target: Target,
) -> mxcast::Result<()> {
    let rows: usize = leading.iter().sum();
    let scales = |&rows| ScaleLayout::new(Nvfp4, Direction::Rowwise, rows, COLS, true).bytes();
    let extend = |buffer: &Buffer| {
        let bytes_before = match buffer.name {
            "x" => rows * COLS * BF16.bytes(),
            "data" => Nvfp4.data_bytes(rows * COLS),
            "scale" => leading.iter().map(scales).sum(),
            "rstd" => rows * size_of::<f32>(),
            _ => return None,
        };
        let memory = Memory::new(target, bytes_before + buffer.bytes.len());
        memory.write(bytes_before, &buffer.bytes);
        let mut shape = buffer.shape.clone();
        shape[0] += bytes_before / (buffer.bytes.len() / shape[0]);
        Some((buffer.clone(), memory, bytes_before, shape))
    };
    let extended: Vec<_> = buffers.iter().filter_map(extend).collect();
    let huge = |name| {
        let (buffer, memory, _, shape) =
            extended.iter().find(|(buffer, ..)| buffer.name == name)?;
        Some(memory.tensor(0, buffer.dtype, shape, None))
    };
    let mut sizes: Vec<_> = cast.source.members().iter().map(|&(rows, _)| rows as i64).collect();
    sizes.iter_mut().zip(leading).for_each(|(size, &rows)| *size = rows as i64);
    let sizes = Buffer::integers("group_sizes", DType::I64, &sizes);
    let size_memory = Memory::new(target, sizes.bytes.len());
    size_memory.write(0, &sizes.bytes);

    let mut request = cast.request(views);
    [request.output.data, request.output.scale] = ["data", "scale"].map(huge);
    request.input.x = huge("x").unwrap();
    if let Some(norm) = &mut request.norm {
        norm.rstd = huge("rstd").unwrap();
    }
    if let Some(groups) = &mut request.input.groups {
        groups.rows = Some(size_memory.tensor(0, sizes.dtype, &sizes.shape, None));
    }
    target.run(&request)?;
    for (buffer, memory, bytes_before, _) in &extended {
        views.write(buffer.name, &memory.read(*bytes_before, buffer.bytes.len()));
    }
    Ok(())
}

fn tail(settings: &[Setting], leading: &'static [usize], shape: Shape) {
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let mut cast = kind(BF16, Nvfp4, settings);
    (cast.source, cast.amax) = (cast.source.shaped(shape), AmaxMode::Absent);
    (cast.source.fill, cast.scale_shape) = (fill::TOKENS, ScaleShape::Tight);
    let case = Case::from(cast.clone());
    // Only the first run is huge. The one that repeats its sums must not depend on the rows before.
    let (buffers, is_first) = (case.buffers.clone(), Cell::new(true));
    check([case.calling(move |views, target| {
        match target != Target::Reference && is_first.take() {
            true => run_behind(leading, &cast, &buffers, views, target),
            false => target.run(&cast.request(views)),
        }
    })]);
}

const RMS: Setting = |cast| cast.source.norm = Some(Normalizer::new(NormKind::Rms, BF16));

tests! { tail:
    norm(&[RMS, SWIZZLE], &[131_072], (5, COLS).into());
    ragged(&[SWIZZLE], &[100_001, 31_070], Shape::ragged(1, &[0, 0, 3, 0, 6], 0, COLS));
}

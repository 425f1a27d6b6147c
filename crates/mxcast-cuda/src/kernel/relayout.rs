//! The kernel that moves scales from one order to another: `relayout.cuh`.

use mxcast_core::groups::GRANULE;
use mxcast_core::layout::Order;
use mxcast_core::{Direction, Result, job};

use super::arguments::{Extent, Scales};
use super::stub::Stub;
use super::utility::{self, THREADS};
use super::walk::Grid;
use crate::function::{Function, Queue};

arguments! {
    RelayoutArguments {
        extent: Extent, from: Scales, to: Scales,
        from_order: u32, to_order: u32, block: u32, columnwise: u32, grouped: u32, tiles: u32,
    }
}

pub(super) fn stub(ragged: bool) -> Stub {
    let function = format!("relayout<{ragged}>");
    Stub { header: "relayout", ..utility::stub::<RelayoutArguments>(&function) }
}

pub(super) fn launch(kernel: &Function, job: &job::Relayout, queue: Queue) -> Result<()> {
    let Grid { blocks: tiles, extent, .. } =
        Grid::of_scaled_tiles(&job.extent, GRANULE as u32, GRANULE as u32, &job.to);
    let order = |scales: &job::Scales| match scales.layout.order {
        Order::LineMajor { .. } => 0,
        Order::BlockMajor { .. } => 1,
        Order::Swizzled => 2,
    };
    let arguments = RelayoutArguments {
        extent,
        from: Scales::of(&job.from, &job.extent),
        to: Scales::of(&job.to, &job.extent),
        from_order: order(&job.from),
        to_order: order(&job.to),
        block: job.format.block_size() as u32,
        columnwise: (job.direction == Direction::Columnwise).into(),
        grouped: job.extent.split.is_some().into(),
        tiles: tiles as u32,
    };
    queue.launch(kernel, tiles.div_ceil(THREADS as usize / 32), &arguments)
}

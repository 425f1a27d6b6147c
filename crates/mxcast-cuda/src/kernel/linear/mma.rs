//! The kernel that multiplies with `mma.sync`: `linear_mma.cuh`.

use mxcast_core::Result;
use mxcast_core::linear::LinearConfig;

use super::tiles::Problem;
use super::{LinearArguments, definitions};
use crate::function::{Function, Queue};
use crate::kernel::Stub;

/// The launch shape of one such kernel.
#[derive(Clone, Copy, Debug)]
pub(super) struct MmaTile {
    pub tokens: u32,
    /// The rows of the weight that a warp takes.
    pub warp_rows: u32,
    /// Those of the thread block.
    pub rows: u32,
    /// The warps that divide the K of the same rows.
    pub splits: u32,
    /// The loads of 32 FP4 weights that a lane has in flight for each of its rows.
    pub steps: u32,
    /// The thread blocks that share a multiprocessor.
    pub resident: u32,
}

impl MmaTile {
    pub fn stub(&self, config: &LinearConfig) -> Stub {
        let Self { tokens, warp_rows, rows, splits, .. } = *self;
        let threads = 32 * rows / warp_rows * splits;
        // Wider elements have as many bytes in flight, as far as they can.
        let steps = (self.steps * 4).div_ceil(config.weight.format.element_bits() as u32);
        let sizes = format!(
            "THREADS = {threads}, TOKENS = {tokens}, ROWS = {rows}, WARP_ROWS = {warp_rows}, \
             SPLITS = {splits}, STEPS = {steps}, STAGED = false"
        );
        let name = format!("{config:?} with {self:?}");
        Stub {
            definitions: definitions(config, &sizes),
            resident_blocks: self.resident,
            ..Stub::new::<LinearArguments>(name, "linear_mma", "linear_mma<Config>", threads)
        }
    }

    pub fn launch(
        &self,
        kernel: &Function,
        problem: &Problem,
        arguments: &LinearArguments,
        queue: Queue,
    ) -> Result<()> {
        queue.launch(kernel, problem.most_tiles(self.rows, self.tokens), arguments)
    }
}

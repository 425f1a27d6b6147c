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
    /// Those of the weight.
    pub rows: u32,
    /// They divide K.
    pub warps: u32,
    /// The loads of 32 FP4 weights that a lane has in flight for each of its rows.
    pub steps: u32,
    /// The thread blocks that share a multiprocessor.
    pub resident: u32,
}

impl MmaTile {
    pub fn stub(&self, config: &LinearConfig) -> Stub {
        let (tokens, rows, threads) = (self.tokens, self.rows, 32 * self.warps);
        // Wider elements have as many bytes in flight, as far as they can.
        let steps = (self.steps * 4).div_ceil(config.weight.format.element_bits() as u32);
        let sizes =
            format!("THREADS = {threads}, TOKENS = {tokens}, ROWS = {rows}, STEPS = {steps}");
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

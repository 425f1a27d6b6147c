//! The launch shapes of passes. They were measured on an H100, and change no quantized byte.

use mxcast_core::config::{EpilogueConfig, PassConfig, TransformConfig};
use mxcast_core::groups::Extent;
use mxcast_core::job::chunk_rows;
use mxcast_core::{Activation, Direction, Float, NormKind};

use crate::kernel::walk::Walk;

/// The values of a run; see `run.cuh`.
pub(super) const RUN: u32 = 16;

/// The launch shape of a pass.
#[derive(Clone, Copy, Debug)]
pub(in crate::kernel) struct PassShape {
    pub(super) walk: Walk,
    /// The rows from which a thread takes a run each.
    pub depth: u32,
    /// How many of them have their loads in flight together.
    pub batch: u32,
    /// The registers that a thread may use, which decides how many threads are resident.
    pub registers: u32,
    /// The tiles down a column that go before the next column's. Transposed lines then get their
    /// neighbouring bytes soon enough for the L2 to join them.
    pub band: u32,
    /// Whether the input is asked into the L2 while the kernel before this one drains.
    pub prefetch: bool,
    /// Whether a cluster takes all the tiles along its rows, to add them up; see `bands.cuh`.
    pub sums_rows: bool,
}

/// What the values of a pass must be seen together with.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reach {
    /// Their block of a row.
    Row,
    /// All of their row.
    WholeRow,
    /// All of a small matrix.
    Matrix,
    /// The rows above and below, or their member of a group.
    Column,
    /// Their column, as a line of the output.
    Transposed,
}

/// What a pass does to a value.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Work {
    /// Takes its amax, after a rotation at most.
    Amax,
    /// Rounds it to nearest.
    Plain,
    /// Rotates it or rounds it stochastically.
    Training,
    /// Tries several scales.
    Search,
    /// Makes it from this many inputs.
    Fused(u32),
}

fn reduces_rows(config: &PassConfig) -> bool {
    config.transform.is_some_and(TransformConfig::reduces_rows)
}

impl Reach {
    fn of(config: &PassConfig) -> Self {
        match config.epilogue {
            EpilogueConfig::Blocks(it) if config.finds_amax && !it.row_scaled => Self::Matrix,
            // A tile of a ragged group is partly empty, and cannot be read before it is found.
            _ if config.stays_in_rows()
                && (config.finds_amax || reduces_rows(config) || config.ragged) =>
            {
                Self::WholeRow
            }
            EpilogueConfig::Blocks(it)
                if it.columnwise && it.packing().transposes(Direction::Columnwise) =>
            {
                Self::Transposed
            }
            EpilogueConfig::RotatedValues | EpilogueConfig::RotatedAmax => Self::Transposed,
            EpilogueConfig::Blocks(it) if it.columnwise || it.block_2d => Self::Column,
            EpilogueConfig::LineAmax { .. } => Self::Column,
            _ if config.dbias || config.grouped => Self::Column,
            _ => Self::Row,
        }
    }
}

impl Work {
    fn of(config: &PassConfig) -> Self {
        let gated = config.activation.is_some_and(Activation::is_gated);
        match config.epilogue {
            EpilogueConfig::Blocks(it) if it.four_over_six.is_some() || it.search => Self::Search,
            _ if config.activation.is_some() || config.transform.is_some() => {
                Self::Fused(1 + u32::from(gated) + u32::from(config.backward))
            }
            EpilogueConfig::Blocks(it) if it.hadamard || it.stochastic => Self::Training,
            EpilogueConfig::Blocks(_)
            | EpilogueConfig::Values(_)
            | EpilogueConfig::RotatedValues => Self::Plain,
            _ => Self::Amax,
        }
    }
}

impl PassShape {
    pub fn of(config: &PassConfig) -> Self {
        use {Reach::*, Work::*};
        let (reach, work) = (Reach::of(config), Work::of(config));
        let (swizzled, fp8, shuffles_squares) = match config.epilogue {
            EpilogueConfig::Blocks(it) => {
                let shuffles = it.block_2d && it.packing().transposes(Direction::Columnwise);
                (it.swizzle, !it.format.packs_pairs(), shuffles)
            }
            _ => (false, false, false),
        };
        let wide =
            config.dtype == Float::F32 || config.epilogue == EpilogueConfig::Values(Float::F32);
        let (residual, layer) = match config.transform {
            Some(TransformConfig::Norm(norm)) => (norm.residual, norm.kind == NormKind::Layer),
            _ => (false, false),
        };
        let (sums, grouped) = (config.dbias, config.grouped);
        let gated = config.activation.is_some_and(Activation::is_gated);
        let rows = |threads, step| Walk::Rows { threads, step };
        let whole_rows = |threads| Walk::WholeRows { threads };
        let tiles = |rows, cols| Walk::Tiles { rows, cols };
        // With dbias, a tile is as tall as a chunk of the column sums.
        let derivative = config.activation.filter(|_| config.backward);
        let chunk = |cols| tiles(chunk_rows(derivative, grouped) as u32, cols);

        // For 16-bit values. Wide tiles keep writes in whole sectors, whatever a row's length.
        #[rustfmt::skip]
        let (mut walk, mut depth, batch, mut registers) = match (reach, work) {
            (Row, Plain) if swizzled && fp8 && !wide  => (rows(128, 32),   4, 4,  64),
            (Row, Plain) if config.amax && !wide      => (rows(256, 1),    4, 4,  64),
            (Row, Plain | Training)                   => (rows(256, 1),    1, 1,  32),
            (Row, Amax)                               => (rows(256, 1),    4, 4,  64),
            (Row, Search)                             => (rows(128, 1),    2, 2,  64),
            (Row, Fused(1))                           => (rows(256, 1),    2, 2,  48),
            (Row, Fused(_))                           => (rows(256, 1),    1, 1,  64),

            (Matrix, _)                               => (rows(128, 1),    1, 4, 128),
            (WholeRow, Search | Fused(3))             => (whole_rows(512), 2, 1, 128),
            (WholeRow, Fused(2))                      => (whole_rows(512), 2, 1,  64),
            (WholeRow, _) if residual                 => (whole_rows(512), 2, 1,  64),
            (WholeRow, _) if fp8 && !layer            => (whole_rows(512), 2, 1,  64),
            (WholeRow, Fused(_))                      => (whole_rows(288), 4, 1,  72),
            (WholeRow, _)                             => (whole_rows(256), 4, 1,  80),

            (Column, Plain) if sums                   => (chunk(128),      4, 4,  80),
            (Column, Fused(2)) if sums && !grouped    => (chunk(128),      4, 2,  96),
            (_, Fused(2)) if sums                     => (chunk(64),       2, 2,  72),
            (_, Fused(_)) if sums && grouped          => (chunk(64),       2, 2, 128),
            (_, Fused(_)) if sums                     => (chunk(64),       2, 2,  96),
            (_, Search) if sums                       => (chunk(64),       4, 2, 168),
            _ if sums                                 => (chunk(64),       4, 4,  96),

            (Column, Amax | Plain | Training)         => (tiles(32, 512),  4, 4,  80),
            (Column, Fused(1))                        => (tiles(32, 256),  4, 2,  80),
            (Column, Fused(2)) if gated               => (tiles(32, 256),  2, 2,  80),
            (Column, Fused(2))                        => (tiles(32, 256),  4, 2,  96),
            (Column, Fused(_))                        => (tiles(32, 256),  2, 1,  80),
            (Column, Search)                          => (tiles(32, 512),  4, 1, 128),

            (Transposed, Amax) if !grouped            => (tiles(64, 128),  2, 2,  40),
            (Transposed, Plain) if !grouped           => (tiles(128, 128), 4, 4,  64),
            (Transposed, Amax | Plain | Training)     => (tiles(128, 128), 4, 4,  80),
            (Transposed, Fused(1)) if !grouped        => (tiles(64, 128),  2, 2,  48),
            (Transposed, Fused(1 | 2))                => (tiles(64, 128),  4, 2,  80),
            (Transposed, Fused(_))                    => (tiles(64, 64),   2, 2,  96),
            (Transposed, Search)                      => (tiles(64, 128),  4, 2, 168),
        };

        if let Walk::Tiles { rows, cols } = walk {
            // With fewer rows a thread, a warp would not hold whole 2D blocks, and the sums
            // of a transposed float32 tile would not fit in shared memory.
            if depth < 4 && (shuffles_squares || sums && wide && reach == Transposed) {
                (depth, registers) = (4, 2 * registers);
            }
            // A tile must lie within a member, and a transposed one must fit in shared memory.
            if grouped && !config.ragged && cols > 128
                || wide && reach == Transposed && rows * cols > 8192
            {
                walk = tiles(16 * depth, 128);
            }
        }
        let registers = (registers << u32::from(wide)).min(255);
        let sums_rows = reduces_rows(config) && reach != WholeRow;
        let band = match walk {
            Walk::Tiles { rows, .. } if reach == Transposed && !grouped && !sums_rows => 512 / rows,
            _ => 1,
        };
        // A kernel that is bound by arithmetic only loses by the extra instructions.
        let prefetch = work == Plain && !(reach == Row && swizzled && !fp8);
        Self { walk, depth, batch, registers, band, prefetch, sums_rows }
    }

    /// The threads that share a whole row of `span` columns, and those of a block; see `team.cuh`.
    #[inline]
    pub fn team(&self, whole: &Extent, span: usize, multiprocessors: u32) -> (u32, u32) {
        const WARP: u32 = 32;
        let runs = (span / RUN as usize) as u32;
        if runs <= WARP {
            // It takes a whole warp to find a member.
            let team = runs.div_ceil(self.depth).max(4).next_power_of_two();
            return (if whole.split.is_some() { WARP } else { team }, 4 * WARP);
        }
        // A few rows are done soonest by as many threads as can help.
        let share = if whole.rows <= 2 * multiprocessors as usize { 1 } else { self.depth };
        let team = runs.div_ceil(share).next_multiple_of(WARP).min(self.threads());
        (team, team)
    }

    pub fn threads(&self) -> u32 {
        self.walk.threads(RUN * self.depth)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use itertools::iproduct;
    use mxcast_core::config::{KernelConfig, Scheme};
    use mxcast_core::{ErrorMetric, Format, Recipe};
    use rayon::prelude::*;

    use super::*;
    use crate::Arch;
    use crate::compile::Program;

    /// The kernels assert what they need of a shape, and the compiler refuses too much shared memory.
    #[test]
    fn every_shape_compiles_with_every_stage_that_can_get_it() {
        const BOTH: [bool; 2] = [false, true];
        let formats = [Format::Mxfp8, Format::Nvfp4, Format::Mxfp4];
        let schemes =
            iproduct!(formats, BOTH, BOTH, 0..3).filter_map(|(format, both, square, work)| {
                let mut recipe = Recipe::new(format);
                (recipe.columnwise, recipe.block_2d) = (both, square);
                // FP8 has no 4over6, and the others no choice of transposing.
                recipe.transpose = work == 1 && format == Format::Mxfp8;
                recipe.four_over_six = (work == 1 && !recipe.transpose).then_some(ErrorMetric::Mae);
                recipe.scheme(work == 2).ok()
            });
        let others = [
            EpilogueConfig::Nothing,
            EpilogueConfig::Values(Float::F32),
            EpilogueConfig::RotatedAmax,
        ];
        let epilogues: Vec<_> = schemes.map(EpilogueConfig::Blocks).chain(others).collect();
        let sources =
            iproduct!([None, Some(Activation::Relu), Some(Activation::Reglu)], BOTH, BOTH).filter(
                |&(activation, backward, dbias)| {
                    if activation.is_some() { backward || !dbias } else { !backward }
                },
            );

        // One configuration for each geometry, kind of stage and size of value.
        let mut kinds = HashMap::new();
        for ((activation, backward, dbias), &epilogue, dtype, grouped) in
            iproduct!(sources, &epilogues, [Float::BF16, Float::F32], [true, false])
        {
            if epilogue == EpilogueConfig::RotatedAmax && (dtype != Float::BF16 || dbias) {
                continue;
            }
            let config = PassConfig {
                activation,
                backward,
                grouped,
                dbias,
                amax: true,
                ..PassConfig::new(dtype, epilogue)
            };
            let PassShape { walk, depth, .. } = PassShape::of(&config);
            let stages = match epilogue {
                EpilogueConfig::Blocks(Scheme {
                    format,
                    columnwise,
                    block_2d,
                    four_over_six,
                    transpose,
                    ..
                }) => Some((
                    format.packs_pairs(),
                    (columnwise, transpose),
                    block_2d.then_some((format, four_over_six)),
                )),
                _ => None,
            };
            let kind = (format!("{walk:?}"), depth, stages, dtype, dbias);
            let is_1d = matches!(epilogue, EpilogueConfig::Blocks(it) if !it.block_2d);
            if backward && is_1d && !dbias {
                let transform = Some(TransformConfig::Factors { gradient: true });
                kinds.entry((kind.clone(), true)).or_insert(PassConfig { transform, ..config });
            }
            kinds.entry((kind, false)).or_insert(config);
        }
        let target = Arch::new(90).unwrap().into();
        kinds.into_par_iter().for_each(|(_, config)| {
            for program in Program::all(&[KernelConfig::Pass(config)], target) {
                program.compile().unwrap_or_else(|error| panic!("{error}"));
            }
        });
    }
}

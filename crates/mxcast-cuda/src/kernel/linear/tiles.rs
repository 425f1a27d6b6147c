//! The tiles of a product, and the choice among them. The figures were measured on Hopper.

use super::mma::MmaTile;
use super::wgmma::WgmmaTile;

/// The sizes that choose a tile.
#[derive(Clone, Copy, Debug)]
pub(super) struct Problem {
    pub tokens: usize,
    /// The rows of one expert's weight.
    pub rows: usize,
    pub cols: usize,
    pub element_bits: usize,
    /// Their number, if the weight is a group of experts.
    pub experts: Option<usize>,
    pub multiprocessors: usize,
}

impl Problem {
    /// The tokens that an expert gets if it gets any. The host does not know the counts, so this is
    /// a little above what an even router would give.
    fn tokens_each(&self) -> usize {
        let Some(experts) = self.experts else { return self.tokens };
        let mean = self.tokens.div_ceil(experts);
        (mean + (2 * mean).isqrt()).min(self.tokens)
    }

    /// The most tiles of this size that any counts can need. It follows `Schedule` in `linear.cuh`.
    pub fn most_tiles(&self, rows: u32, tokens: u32) -> usize {
        let slots = match self.experts {
            None => self.tokens.div_ceil(tokens as usize),
            Some(experts) => (self.tokens / tokens as usize + experts).min(self.tokens),
        };
        slots * self.rows.div_ceil(rows as usize)
    }

    fn likely_tiles(&self, rows: u32, tokens: u32) -> usize {
        let slots = self.experts.unwrap_or(1) * self.tokens_each().div_ceil(tokens as usize);
        slots.min(self.tokens) * self.rows.div_ceil(rows as usize)
    }

    /// How many times the tiles fill the GPU.
    fn waves(&self, tile: &MmaTile) -> usize {
        let at_once = tile.resident as usize * self.multiprocessors;
        self.likely_tiles(tile.rows, tile.tokens).div_ceil(at_once.max(1))
    }
}

const fn mma(tokens: u32, rows: u32, warps: u32, steps: u32, resident: u32) -> MmaTile {
    MmaTile { tokens, rows, warps, steps, resident }
}

/// The fewer rows a weight has, the more warps must share each to keep the memory busy.
#[rustfmt::skip]
pub(super) const MMA: [MmaTile; 8] = [
    //  tokens  rows  warps  steps  resident blocks
    mma(     8,   16,    16,     1,  2),
    mma(     8,   16,     8,     2,  2),
    mma(     8,   16,     4,     2,  5),
    mma(     8,   32,     4,     1,  5),
    mma(    16,   32,    16,     1,  1),
    mma(    16,   32,     8,     1,  2),
    mma(    32,   32,     8,     1,  1),
    mma(    32,   64,     4,     1,  2),
];

/// An index into [`MMA`].
pub(super) fn choose_mma(problem: &Problem) -> usize {
    let waves = |index: usize| problem.waves(&MMA[index]);
    match problem.tokens_each() {
        ..=8 if waves(0) <= 1 && problem.element_bits == 4 => 0,
        ..=8 if waves(1) <= 1 => 1,
        // With more tokens, a warp needs more rows to make up for its loads of x.
        ..=8 if waves(2) <= 1
            || problem.tokens <= 2 && (waves(3) <= 2 || problem.element_bits > 4) =>
        {
            2
        }
        ..=8 => 3,
        9..=16 if waves(4) <= 1 && problem.cols > 4096 => 4,
        9..=16 => 5,
        _ if waves(6) <= 1 => 6,
        _ => 7,
    }
}

/// Whether `mma.sync` is the faster on a GPU that also has `wgmma`, whose pipeline is slow to start.
pub(super) fn prefers_mma(problem: &Problem) -> bool {
    const SMALL_WEIGHT: usize = 24 << 20;
    match problem.tokens_each() {
        ..=8 => true,
        9..=16 if problem.experts.is_some() => false,
        9..=16 => problem.waves(&MMA[4]) <= 1 || problem.rows * problem.cols <= SMALL_WEIGHT,
        _ => false,
    }
}

const fn wgmma(
    tokens: u32,
    warpgroups: u32,
    row_bytes: u32,
    batch: u32,
    resident: u32,
) -> WgmmaTile {
    WgmmaTile { tokens, warpgroups, row_bytes, batch, resident }
}

#[rustfmt::skip]
pub(super) const WGMMA: [WgmmaTile; 12] = [
    //    tokens  warpgroups  row bytes  batch  resident blocks
    wgmma(    16,          1,       128,     4,  3),
    wgmma(    16,          2,       128,     2,  2),
    wgmma(    16,          4,       128,     2,  1),
    wgmma(    32,          1,       128,     2,  3),
    wgmma(    32,          2,       128,     2,  2),
    wgmma(    32,          4,       128,     2,  1),
    wgmma(    64,          1,        64,     2,  2),
    wgmma(    64,          2,        64,     2,  2),
    wgmma(   128,          1,        64,     2,  2),
    wgmma(   128,          2,        64,     2,  1),
    wgmma(   128,          4,        64,     1,  1),
    wgmma(   256,          2,        64,     2,  1),
];

/// The most thread blocks that divide the K of a tile. Larger clusters leave multiprocessors idle.
pub(super) const MOST_SPLITS: u32 = 3;

/// The index into [`WGMMA`], and the blocks of a cluster, that are estimated to be the fastest.
pub(super) fn choose_wgmma(problem: &Problem) -> (usize, u32) {
    // The tallest tile of few tokens wins once it nearly fills several waves, which the fit does not see.
    const TALL: usize = 2;
    let WgmmaTile { tokens, .. } = WGMMA[TALL];
    if problem.experts.is_none() && problem.tokens <= tokens as usize {
        let (tiles, wave) =
            (problem.likely_tiles(WGMMA[TALL].rows(), tokens), problem.multiprocessors);
        if tiles > wave && 5 * tiles >= 4 * tiles.next_multiple_of(wave.max(1)) {
            return (TALL, 1);
        }
    }
    // A cluster has one tile, and the host cannot number those of experts.
    let most_splits = if problem.experts.is_some() { 1 } else { MOST_SPLITS };
    let choices =
        (0..WGMMA.len()).flat_map(|index| (1..=most_splits).map(move |splits| (index, splits)));
    choices
        .min_by_key(|&(index, splits)| picoseconds(problem, &WGMMA[index], splits))
        .unwrap_or((0, 1))
}

/// The time of the busiest multiprocessor, from a fit to timings of every tile.
fn picoseconds(problem: &Problem, tile: &WgmmaTile, splits: u32) -> usize {
    let [tokens, warpgroups, resident, splits] =
        [tile.tokens, tile.warpgroups, tile.resident, splits].map(|number| number as usize);
    // Clusters of three do not divide the groups that multiprocessors come in.
    let usable =
        if splits == 3 { problem.multiprocessors * 9 / 10 } else { problem.multiprocessors };
    let blocks = (problem.likely_tiles(tile.rows(), tile.tokens) * splits).div_ceil(usable.max(1));
    // Resident blocks wait together, but take turns at decoding and multiplying. They wait the
    // longer, the fewer of their stages fit in shared memory.
    let stage = tokens * resident * problem.element_bits;
    let waiting = blocks.div_ceil(resident) * (10_000 + 15 * stage);
    let working = blocks * warpgroups * (15_000 + 110 * tokens);
    let adding_up = if splits > 1 { blocks * 8_000 * tokens * warpgroups } else { 0 };
    let total = problem.cols.div_ceil(16 * splits) * (waiting + working) + adding_up;
    // Where large tiles leave multiprocessors idle, pairs of small ones spread over them all.
    if (tokens, warpgroups, splits) == (128, 1, 3) { total / 10 * 9 } else { total }
}

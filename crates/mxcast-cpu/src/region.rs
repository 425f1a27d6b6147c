//! Rectangles of a member, and their division among threads.

use std::sync::atomic::{AtomicUsize, Ordering};

use mxcast_core::Direction;
use mxcast_core::groups::{Extent, Member};

use crate::simd::LANES;
use crate::threads;

/// The side of a tile. It holds whole tiles of scales, and whole chunks of column sums.
pub(crate) const SIDE: usize = 128;

/// The width of a task is a multiple of this, but for a row's last.
const TASK_UNIT: usize = 8 * SIDE;

/// The tasks for each thread that let all finish at about the same time.
const TASKS_PER_THREAD: usize = 4;

/// A rectangle of one member. It is never empty.
#[derive(Clone, Copy)]
pub(crate) struct Region<'a> {
    pub member: &'a Member,
    pub first_row: usize,
    pub first_col: usize,
    pub rows: usize,
    pub cols: usize,
}

/// The place of a panel in its member: up to [`LANES`] lines, each up to [`SIDE`] long.
#[derive(Clone, Copy)]
pub(crate) struct Lines {
    /// The first line, counted from the tile's.
    pub in_tile: usize,
    /// The first line.
    pub first: usize,
    /// The number of lines.
    pub count: usize,
    /// Where the panel starts along them.
    pub start: usize,
    /// Its length.
    pub len: usize,
}

impl Region<'_> {
    /// Its parts of at most `rows` x `cols`, in reading order.
    pub fn split(self, rows: usize, cols: usize) -> impl Iterator<Item = Self> {
        (0..self.rows).step_by(rows).flat_map(move |row| {
            (0..self.cols).step_by(cols).map(move |col| self.part(row, col, rows, cols))
        })
    }

    /// Its first `cols` columns and the others, where there are any.
    #[cfg(target_arch = "x86_64")]
    pub fn cut_at(self, cols: usize) -> [Option<Self>; 2] {
        [self.part(0, 0, self.rows, cols), self.part(0, cols, self.rows, self.cols)]
            .map(|part| (part.cols > 0).then_some(part))
    }

    fn part(self, row: usize, col: usize, rows: usize, cols: usize) -> Self {
        Self {
            first_row: self.first_row + row,
            first_col: self.first_col + col,
            rows: rows.min(self.rows - row),
            cols: cols.min(self.cols - col),
            ..self
        }
    }

    /// The panels of a tile.
    pub fn panels(self, direction: Direction) -> impl Iterator<Item = Lines> + use<> {
        let (first, start) = direction.orient(self.first_row, self.first_col);
        let (lines, len) = direction.orient(self.rows, self.cols);
        (0..lines).step_by(LANES).map(move |in_tile| {
            let count = LANES.min(lines - in_tile);
            Lines { in_tile, first: first + in_tile, count, start, len }
        })
    }

    /// The index of its first element, in a contiguous tensor of all members.
    pub fn first_element(self) -> usize {
        self.member.first_element + self.first_row * self.member.cols + self.first_col
    }
}

/// Calls `work` once for each task of `extent`, on any thread.
///
/// # Safety
/// The sizes of a group must be in host memory, and `work` must be safe to call for different
/// tasks at once. That cannot be left to `Sync`, since jobs are made of raw pointers.
pub(crate) unsafe fn for_each_task(extent: &Extent, work: &dyn Fn(Region)) {
    // Memory streams best along whole rows, so they are cut only to keep the threads busy.
    let bands = extent.rows.div_ceil(SIDE).max(1);
    let shape = |tasks: usize| (SIDE, tasks.div_ceil(bands));
    // SAFETY: passed on from the caller.
    unsafe { share_out(extent, &shape, work) }
}

/// Like [`for_each_task`], for tasks that have whole rows. They are as low as it takes to keep the
/// threads busy, and start at multiples of `unit` rows, which divides [`SIDE`].
pub(crate) unsafe fn for_each_band(extent: &Extent, unit: usize, work: &dyn Fn(Region)) {
    let rows = extent.rows;
    let shape = |tasks: usize| ((rows / tasks).next_power_of_two().clamp(unit, SIDE), 1);
    // SAFETY: passed on from the caller.
    unsafe { share_out(extent, &shape, work) }
}

/// From the number of tasks that is wanted, `shape` gives their height and the parts of a row.
unsafe fn share_out(
    extent: &Extent,
    shape: &(dyn Fn(usize) -> (usize, usize) + Sync),
    work: &dyn Fn(Region),
) {
    struct Shared<'a>(&'a Extent, &'a dyn Fn(Region));

    // SAFETY: the caller vouches for both.
    unsafe impl Sync for Shared<'_> {}

    let (shared, tickets) = (&Shared(extent, work), AtomicUsize::new(0));
    threads::together(extent.rows * extent.cols, &|threads| {
        let Shared(extent, work) = *shared;
        let (height, cuts) = shape(TASKS_PER_THREAD * threads);
        // Tasks are numbered through all members. Each thread takes the next that is free.
        let take = || tickets.fetch_add(1, Ordering::Relaxed);
        let (mut ticket, mut passed) = (take(), 0);
        // SAFETY: the caller vouches for the sizes.
        for member in unsafe { extent.members() } {
            let Member { rows, cols, .. } = member;
            let whole = Region { member: &member, first_row: 0, first_col: 0, rows, cols };
            let width = cols.div_ceil(cuts).max(1).next_multiple_of(TASK_UNIT);
            let across = cols.div_ceil(width);
            let tasks = rows.div_ceil(height) * across;
            while ticket < passed + tasks {
                let (band, step) = ((ticket - passed) / across, (ticket - passed) % across);
                work(whole.part(band * height, step * width, height, width));
                ticket = take();
            }
            passed += tasks;
        }
    });
}

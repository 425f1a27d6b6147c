//! Matrices that lie back to back in one buffer, with sizes that may be known only to the device.
//!
//! | What varies | Shape of the whole | Member `i` |
//! |---|---|---|
//! | nothing | `[count * M, N]` | `[M, N]` |
//! | rows | `[capacity, N]` | `[rows[i], N]` |
//! | columns | `[M, capacity]` | its own contiguous `[M, cols[i]]` |
//! | both | `[1, capacity]` | its own contiguous `[rows[i], cols[i]]` |

use crate::layout::{ScaleLayout, TILE_LINES};
use crate::{Checked, Direction, Format, Refusal};

/// A size that varies is a multiple of this, so that a member's scales are whole tiles.
pub const GRANULE: usize = TILE_LINES;

/// An array of `i32` or `i64` on the job's device.
#[derive(Clone, Copy, Debug)]
pub struct Integers {
    /// The first element; aligned.
    pub data: *mut u8,
    /// Whether elements are `i64`.
    pub wide: bool,
}

impl Integers {
    /// Reads one element.
    ///
    /// # Safety
    /// It must exist, in host memory.
    pub unsafe fn get(&self, index: usize) -> i64 {
        // SAFETY: the caller vouches for the element, and validation for its alignment.
        unsafe {
            match self.wide {
                true => *self.data.cast::<i64>().add(index),
                false => (*self.data.cast::<i32>().add(index)).into(),
            }
        }
    }

    /// Writes one element.
    ///
    /// # Safety
    /// It must exist, in writable host memory.
    pub unsafe fn set(&self, index: usize, value: i64) {
        // SAFETY: the caller vouches for the element, and validation for its alignment.
        unsafe {
            match self.wide {
                true => *self.data.cast::<i64>().add(index) = value,
                false => *self.data.cast::<i32>().add(index) = value as i32,
            }
        }
    }
}

/// How a buffer divides into members. `Split<()>` says which sizes vary, but not where they are.
#[derive(Clone, Copy, Debug)]
pub struct Split<Sizes = Integers> {
    /// The number of members; at least one.
    pub count: usize,
    /// The rows of each member, if they vary.
    pub rows: Option<Sizes>,
    /// The columns of each member, if they vary.
    pub cols: Option<Sizes>,
}

/// The shape of a job: one matrix, or the whole of a group.
#[derive(Clone, Copy, Debug)]
pub struct Extent<Sizes = Integers> {
    /// The rows of the whole.
    pub rows: usize,
    /// The columns of the whole.
    pub cols: usize,
    /// The members, if it is a group.
    pub split: Option<Split<Sizes>>,
}

/// One matrix of an [`Extent`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Member {
    /// Its place in the group.
    pub index: usize,
    /// Its rows.
    pub rows: usize,
    /// Its columns.
    pub cols: usize,
    /// The rows of the members before it.
    pub first_row: usize,
    /// The elements of the members before it.
    pub first_element: usize,
    /// The rows of the members before it, each padded to a multiple of [`GRANULE`].
    pub first_padded_row: usize,
}

impl Member {
    /// The position of this member's first scale. Members before it are padded one by one.
    pub fn first_scale(&self, extent: &Extent, format: Format, direction: Direction) -> usize {
        if extent.cols_vary() {
            self.first_element / format.block_size()
        } else {
            let one = |rows| ScaleLayout::new(format, direction, rows, self.cols, false).bytes();
            if extent.rows_vary() { one(self.first_row) } else { self.index * one(self.rows) }
        }
    }

    /// The position of this member's first amax, among one per member or one per line.
    pub fn first_amax(&self, direction: Direction, per_line: bool) -> usize {
        match (per_line, direction) {
            (false, _) => self.index,
            (true, Direction::Rowwise) => self.first_row,
            (true, Direction::Columnwise) => self.index * self.cols,
        }
    }
}

impl<Sizes: Copy> Extent<Sizes> {
    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.rows == 0 || self.cols == 0
    }

    /// The number of members. A lone matrix is one.
    pub fn count(&self) -> usize {
        self.split.map_or(1, |split| split.count)
    }

    /// Whether members differ in their rows.
    pub fn rows_vary(&self) -> bool {
        self.split.is_some_and(|split| split.rows.is_some())
    }

    /// Whether members differ in their columns.
    pub fn cols_vary(&self) -> bool {
        self.split.is_some_and(|split| split.cols.is_some())
    }

    /// The rows of every member, if they do not vary.
    pub fn member_rows(&self) -> Option<usize> {
        match self.split {
            Some(Split { rows: Some(_), .. }) => None,
            Some(Split { cols: None, count, .. }) => Some(self.rows / count),
            _ => Some(self.rows),
        }
    }

    /// Whether the members' data, back to back, is that of one matrix.
    pub fn stacks(&self, format: Format, direction: Direction) -> bool {
        self.split.is_none() || !(format.transposes(direction) || self.cols_vary())
    }

    /// The bytes of scales that the members can need.
    pub fn scale_bytes(&self, format: Format, direction: Direction) -> usize {
        let one = |rows| ScaleLayout::new(format, direction, rows, self.cols, false).bytes();
        match self.member_rows() {
            _ if self.cols_vary() => self.rows * self.cols / format.block_size(),
            Some(rows) => self.count() * one(rows),
            None => one(self.rows),
        }
    }

    /// The number of amaxes: one per member, or one per line.
    pub fn amax_len(&self, direction: Direction, per_line: bool) -> usize {
        let end = Member {
            index: self.count(),
            first_row: self.rows,
            cols: self.cols,
            ..Member::default()
        };
        end.first_amax(direction, per_line)
    }
}

impl Extent {
    /// The members in order, up to the first whose size breaks a rule.
    ///
    /// # Safety
    /// The sizes must be in host memory.
    pub unsafe fn members(&self) -> impl Iterator<Item = Member> + use<> {
        // SAFETY: passed on from the caller.
        unsafe { self.try_members() }.map_while(Checked::ok)
    }

    /// The members in order. Only the first error has a meaning.
    ///
    /// # Safety
    /// The sizes must be in host memory.
    pub unsafe fn try_members(&self) -> impl Iterator<Item = Checked<Member>> + use<> {
        let extent = *self;
        let Split { count, rows, cols } =
            self.split.unwrap_or(Split { count: 1, rows: None, cols: None });
        let mut last = Member::default();
        (0..count).map(move |index| {
            let size = |name, sizes: Option<Integers>, uniform| {
                // SAFETY: a split has `count` sizes, which the caller says are in host memory.
                let Some(size) = sizes.map(|sizes| unsafe { sizes.get(index) }) else {
                    return Ok(uniform);
                };
                usize::try_from(size).ok().filter(|size| size.is_multiple_of(GRANULE)).ok_or_else(
                    || {
                        let rule = format_args!("it must be a multiple of {GRANULE}, or zero");
                        Refusal::value(format_args!("`{name}`[{index}]"), size, rule)
                    },
                )
            };
            let member = Member {
                index,
                rows: size("group_sizes", rows, extent.member_rows().unwrap_or(0))?,
                cols: size("group_columns", cols, extent.cols)?,
                // Nothing bounds the rows of a member that has no columns.
                first_row: last.first_row.saturating_add(last.rows),
                first_element: last.first_element + last.rows * last.cols,
                first_padded_row: last
                    .first_padded_row
                    .saturating_add(last.rows.next_multiple_of(GRANULE)),
            };
            let room = extent.rows * extent.cols - member.first_element;
            let too_tall = cols.is_none() && member.rows > extent.rows - member.first_row;
            if too_tall || member.rows.checked_mul(member.cols).is_none_or(|len| len > room) {
                let (Member { rows, cols, .. }, Extent { rows: height, cols: width, .. }) =
                    (member, extent);
                let name = format_args!("member {index} of `group_sizes`");
                let rule = format_args!("the members must fit in the tensor's {height} x {width}");
                return Err(Refusal::value(name, format_args!("{rows} x {cols}"), rule));
            }
            last = member;
            Ok(member)
        })
    }
}

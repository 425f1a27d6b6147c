//! Matrices that lie back to back in one buffer, with sizes that may be known only to the device.
//!
//! | What varies | Shape of the whole | Member `i` |
//! |---|---|---|
//! | nothing | `[count * M, N]` | `[M, N]` |
//! | rows | `[capacity, N]` | `[rows[i], N]` |
//! | columns | `[M, capacity]` | its own contiguous `[M, cols[i]]` |
//! | both | `[1, capacity]` | its own contiguous `[rows[i], cols[i]]` |
//!
//! Each member's scales are padded by themselves, and begin where those of the one before it end.

use crate::layout::{Packing, ScaleLayout, TILE_BLOCKS, TILE_LINES};
use crate::{Checked, Direction, Format, Refusal};

/// Sizes that vary are multiples of this by default, so that a member's scales are whole tiles.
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
    /// What varying rows, and varying columns, are multiples of.
    pub align: [usize; 2],
}

impl<Sizes> Split<Sizes> {
    /// Members whose sizes, where they vary, are multiples of [`GRANULE`].
    pub fn new(count: usize, rows: Option<Sizes>, cols: Option<Sizes>) -> Self {
        Self { count, rows, cols, align: [GRANULE; 2] }
    }

    /// Which sizes vary, but not where they are.
    pub fn outline(self) -> Split<()> {
        let Self { count, rows, cols, align } = self;
        Split { count, rows: rows.map(drop), cols: cols.map(drop), align }
    }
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
    /// The elements that the padded scales before it stand for, under each of `PADDINGS`.
    pub(crate) first_padded_element: [usize; PADDINGS.len()],
}

/// What scale tensors pad a member's rows and columns to. A tile of blocks of 16 is 64 long.
const PADDINGS: [(usize, usize); 3] = [(GRANULE, GRANULE), (GRANULE, 64), (64, GRANULE)];

/// What the scales of one copy pad a member's rows and columns to.
fn padding(format: Format, direction: Direction) -> (usize, usize) {
    direction.orient(TILE_LINES, TILE_BLOCKS * format.block_size())
}

impl Member {
    /// The position of this member's first scale.
    pub fn first_scale(&self, format: Format, direction: Direction) -> usize {
        let kind = PADDINGS.iter().position(|&sizes| sizes == padding(format, direction));
        self.first_padded_element[kind.expect("blocks have 16 or 32 values")] / format.block_size()
    }

    /// The position after this member's last scale, padding included.
    pub fn end_of_scales(&self, format: Format, direction: Direction) -> usize {
        self.first_scale(format, direction)
            + ScaleLayout::new(format, direction, self.rows, self.cols, false).bytes()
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

    /// Whether sizes vary, and members need not be whole tiles of scales.
    #[inline(always)]
    pub fn is_ragged(&self) -> bool {
        self.split.is_some_and(|Split { rows, cols, align, .. }| {
            let row_multiple = if rows.is_some() { align[0] } else { self.rows };
            let col_multiple = if cols.is_some() { align[1] } else { GRANULE };
            (rows.is_some() || cols.is_some()) && (row_multiple | col_multiple) % GRANULE != 0
        })
    }

    /// A number that divides the rows of every member, and one that divides their columns.
    #[inline(always)]
    pub fn multiples(&self) -> (usize, usize) {
        let [rows, cols] = self.split.map_or([GRANULE; 2], |split| split.align);
        (self.member_rows().unwrap_or(rows), if self.cols_vary() { cols } else { self.cols })
    }

    /// The most that the members' rows add up to, when each is padded to a multiple of `multiple`,
    /// which is a power of two. Columns must not vary.
    pub fn padded_rows(&self, multiple: usize) -> usize {
        if let Some(rows) = self.member_rows() {
            return self.count().saturating_mul(rows.next_multiple_of(multiple));
        }
        let align = self.multiples().0;
        let most_padding = multiple - multiple.min(1 << align.trailing_zeros());
        let padded = self.rows + self.count().min(self.rows / align) * most_padding;
        if self.is_ragged() {
            padded / multiple * multiple
        } else {
            padded.next_multiple_of(multiple)
        }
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
    pub fn stacks(&self, packing: impl Into<Packing>, direction: Direction) -> bool {
        self.split.is_none() || !(packing.into().transposes(direction) || self.cols_vary())
    }

    /// The bytes of scales that the members can need.
    pub fn scale_bytes(&self, format: Format, direction: Direction) -> usize {
        let one = |rows| ScaleLayout::new(format, direction, rows, self.cols, false).bytes();
        match self.member_rows() {
            Some(rows) if self.cols_vary() && self.is_ragged() => one(rows),
            _ if self.cols_vary() => self.rows * self.cols / format.block_size(),
            Some(rows) => self.count() * one(rows),
            None => one(self.padded_rows(padding(format, direction).0)),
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
        let Split { count, rows, cols, align } = self.split.unwrap_or(Split::new(1, None, None));
        let mut last = Member::default();
        (0..count).map(move |index| {
            let size = |name, sizes: Option<Integers>, align, uniform| {
                // SAFETY: a split has `count` sizes, which the caller says are in host memory.
                let Some(size) = sizes.map(|sizes| unsafe { sizes.get(index) }) else {
                    return Ok(uniform);
                };
                usize::try_from(size).ok().filter(|size| size.is_multiple_of(align)).ok_or_else(
                    || {
                        let rule = match align {
                            1 => "a size cannot be negative".to_owned(),
                            GRANULE if cols.is_none() => format!(
                                "it must be a multiple of {align}, unless `group_align` is 1"
                            ),
                            _ => format!("it must be a multiple of {align}, or zero"),
                        };
                        Refusal::value(format_args!("`{name}`[{index}]"), size, rule)
                    },
                )
            };
            let member = Member {
                index,
                rows: size("group_sizes", rows, align[0], extent.member_rows().unwrap_or(0))?,
                cols: size("group_columns", cols, align[1], extent.cols)?,
                // Nothing bounds the rows of a member that has no columns.
                first_row: last.first_row.saturating_add(last.rows),
                first_element: last.first_element + last.rows * last.cols,
                first_padded_row: last
                    .first_padded_row
                    .saturating_add(last.rows.next_multiple_of(GRANULE)),
                first_padded_element: std::array::from_fn(|i| {
                    let (rows, cols) = PADDINGS[i];
                    last.first_padded_element[i]
                        + last.rows.next_multiple_of(rows) * last.cols.next_multiple_of(cols)
                }),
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

//! The division of a call's tensor into members, and the rules for their sizes.

use super::operands::{Access, Operands};
use crate::groups::{Extent, GRANULE, Split};
use crate::{Checked, Device, Error, Refusal, Result, Tensor};

/// Matrices that lie back to back in one tensor, which is their capacity: what follows the last
/// member is left alone.
///
/// A size that varies is a multiple of 128 or of [`align`](Self::align), or zero. Sizes on the CPU are checked. Sizes on a GPU
/// are never read by the host; wrong ones give meaningless output, but no access out of bounds.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Groups<'a> {
    /// The number of members.
    pub count: usize,
    /// The rows of each member, as int64 or int32, if they vary.
    pub rows: Option<Tensor<'a>>,
    /// The columns of each member, if they vary. Each member is then contiguous by itself.
    pub cols: Option<Tensor<'a>>,
    /// What `rows` are multiples of; 128 by default. With 1, members can have any number of rows.
    /// Their data stays contiguous, and each one's scales are padded by themselves.
    pub align: usize,
    /// Whether the caller knows the sizes, and has made room for their scales. Otherwise a cast
    /// on a GPU asks for room for any sizes.
    #[doc(hidden)]
    pub scales_fit: bool,
}

impl<'a> Groups<'a> {
    /// `count` members of one shape.
    pub fn uniform(count: usize) -> Self {
        Self { count, rows: None, cols: None, align: GRANULE, scales_fit: false }
    }

    /// Members with these numbers of rows.
    pub fn by_rows(rows: Tensor<'a>) -> Self {
        Self { rows: Some(rows), ..Self::uniform(rows.len()) }
    }

    /// Checks `groups` as the division of a `rows` x `cols` tensor. Sizes on a GPU are not read.
    #[doc(hidden)]
    pub fn checked_extent(groups: &Option<Self>, rows: usize, cols: usize) -> Checked<Extent> {
        Self::extent(groups, rows, cols, &mut Operands::new())
    }

    /// Checks sizes that are listed on the host, as the division of a `rows` x `cols` tensor. They
    /// must fill it: a list that stops short would leave part of a new result unwritten.
    #[doc(hidden)]
    pub fn check_lists(
        lists: [Option<&[i64]>; 2],
        align: usize,
        rows: usize,
        cols: usize,
    ) -> Result<()> {
        let shapes = lists.map(|list| [list.map_or(0, <[_]>::len)]);
        let view = |i: usize| lists[i].map(|list| Tensor::new(list, &shapes[i])).transpose();
        let count = lists[0].or(lists[1]).map_or(0, <[_]>::len);
        let groups = Groups { rows: view(0)?, cols: view(1)?, align, ..Groups::uniform(count) };
        let extent = groups.divide(rows, cols, GRANULE, &mut Operands::new())?;
        // SAFETY: the sizes are on the host.
        let filled: usize = unsafe { extent.members() }.map(|one| one.rows * one.cols).sum();
        Err(Error::Value(match lists {
            _ if filled == rows * cols => return Ok(()),
            [Some(sizes), None] => {
                let total: i64 = sizes.iter().sum();
                format!("group_sizes adds up to {total}: the tensor has {rows} rows")
            }
            _ => format!("group_columns covers {filled} elements: the tensor has {rows} x {cols}"),
        }))
    }

    #[inline(always)]
    pub(super) fn extent(
        groups: &Option<Self>,
        rows: usize,
        cols: usize,
        operands: &mut Operands,
    ) -> Checked<Extent> {
        match groups {
            None => Ok(Extent { rows, cols, split: None }),
            Some(groups) => groups.divide(rows, cols, GRANULE, operands),
        }
    }

    /// `column_align` is what varying columns are multiples of.
    pub(super) fn divide(
        &self,
        rows: usize,
        cols: usize,
        column_align: usize,
        operands: &mut Operands,
    ) -> Checked<Extent> {
        const MOST_MEMBERS: usize = 65535;
        let count = self.count;
        if !(1..=MOST_MEMBERS).contains(&count) {
            let rule = format_args!("a group has 1 to {MOST_MEMBERS} members");
            return Err(Refusal::value("the length of `group_sizes`", count, rule));
        }
        if self.align == 0 {
            return Err(Refusal::value("group_align", 0, "it must be at least 1"));
        }
        let mut sizes = |name, sizes: &Option<Tensor>| {
            sizes
                .as_ref()
                .map(|sizes| operands.integers(name, sizes, count, Access::Read))
                .transpose()
        };
        let split = Split {
            count,
            rows: sizes("group_sizes", &self.rows)?,
            cols: sizes("group_columns", &self.cols)?,
            align: [self.align, column_align],
        };
        if split.rows.is_none() && split.cols.is_none() && !rows.is_multiple_of(count) {
            let rule = format_args!("its rows must be a multiple of {count}");
            return Err(Refusal::shape("the grouped tensor", &[rows, cols], rule));
        }
        let extent = Extent { rows, cols, split: Some(split) };
        if operands.device() == Some(Device::Cpu) {
            // SAFETY: the sizes were just claimed, on the CPU.
            unsafe { extent.try_members() }.try_for_each(|member| member.map(drop))?;
        }
        Ok(extent)
    }

    /// Only decoding and swizzling take ragged members whose columns vary.
    #[inline(always)]
    pub(super) fn check_for_pass(extent: &Extent) -> Checked {
        if !(extent.cols_vary() && extent.is_ragged()) {
            return Ok(());
        }
        if extent.rows_vary() {
            let first = format_args!("`group_align` {}", extent.multiples().0);
            let reason = format_args!("members of several widths have multiples of {GRANULE} rows");
            return Err(Refusal::conflict(first, "group_columns", reason));
        }
        let rule = format_args!("its rows must be a multiple of {GRANULE}");
        Err(Refusal::shape("the grouped tensor", &[extent.rows, extent.cols], rule))
    }
}

//! The arguments that several kernels share, field for field as `kernels/` declares them.
//!
//! Addresses are plain integers here. No struct has padding, which `bytemuck` checks, and each stub
//! asserts that both sides agree on the size. Planning has checked that sizes fit in 32 bits.

use bytemuck::{Pod, Zeroable};
use mxcast_core::groups::{self, GRANULE};
use mxcast_core::layout::{Order, TILE_BLOCKS, TILE_LINES};
use mxcast_core::{Float, job};

/// A struct that the kernels declare under the same name.
pub(crate) trait Argument: Pod {
    const NAME: &str;
}

macro_rules! arguments {
    ($($name:ident { $($field:ident: $type:ty),+ $(,)? })+) => {$(
        #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(C)]
        pub(super) struct $name { $(pub $field: $type),+ }

        impl $crate::kernel::arguments::Argument for $name {
            const NAME: &str = stringify!($name);
        }
    )+};
}

pub(super) type Address = u64;

arguments! {
    Integers { data: Address, wide: u64 }
    Floats { data: Address, dtype: u64 }
    Extent {
        row_sizes: Integers, col_sizes: Integers, capacity: u64, count: u32, rows: u32, cols: u32, tiles_across: u32,
        ragged: u32, row_mask: u32, col_mask: u32, padded_rows: u32,
    }
    Matrix { data: Address, stride: u64 }
    Scales { data: Address, stride: u32, padded_lines: u32, padded_blocks: u32, tiles: u32 }
    Side { data: Address, scales: Scales, amax: Address, record: Address, amax_value: f32, is_gain: u32 }
}

pub(super) fn address<T>(pointer: *const T) -> Address {
    pointer.expose_provenance() as Address
}

impl Integers {
    pub fn of(integers: Option<groups::Integers>) -> Self {
        integers.map_or(Self::zeroed(), |integers| Self {
            data: address(integers.data),
            wide: integers.wide.into(),
        })
    }
}

impl Floats {
    pub fn of(job::Floats { data, dtype }: job::Floats) -> Self {
        let dtype = match dtype {
            Float::F32 => 0,
            Float::F16 => 1,
            Float::BF16 => 2,
        };
        Self { data: address(data), dtype }
    }
}

impl Extent {
    #[inline]
    pub fn of(extent: &groups::Extent, tiles_across: usize) -> Self {
        // Kernels count on no more of a size than the power of two in it, up to a granule.
        let mask = |align: usize| ((align - 1) & !align & (GRANULE - 1)) as u32;
        let [row_mask, col_mask] = extent.split.map_or([0; 2], |split| split.align.map(mask));
        let only_rows_vary = extent.rows_vary() && !extent.cols_vary();
        Self {
            row_sizes: Integers::of(extent.split.and_then(|split| split.rows)),
            col_sizes: Integers::of(extent.split.and_then(|split| split.cols)),
            capacity: (extent.rows * extent.cols) as u64,
            count: extent.count() as u32,
            rows: extent.member_rows().unwrap_or(extent.rows) as u32,
            cols: if extent.cols_vary() { 0 } else { extent.cols as u32 },
            tiles_across: tiles_across.max(1) as u32,
            ragged: extent.is_ragged().into(),
            row_mask,
            col_mask,
            padded_rows: if only_rows_vary { extent.padded_rows(GRANULE) as u32 } else { 0 },
        }
    }
}

impl Matrix {
    pub fn of(matrix: job::Matrix) -> Self {
        Self { data: address(matrix.data), stride: matrix.stride as u64 }
    }
}

impl Scales {
    /// The kernels work out the layout of a group's members themselves.
    #[inline]
    pub fn of(job::Scales { data, layout, len }: &job::Scales, extent: &groups::Extent) -> Self {
        let data = address(*data);
        if extent.split.is_some() {
            let tiles = (len / (TILE_LINES * TILE_BLOCKS)).try_into().unwrap_or(u32::MAX);
            return Self { data, tiles, ..Self::zeroed() };
        }
        let stride = match layout.order {
            Order::LineMajor { stride } | Order::BlockMajor { stride } => stride as u32,
            Order::Swizzled => 0,
        };
        let (padded_lines, padded_blocks) =
            (layout.padded_lines as u32, layout.padded_blocks as u32);
        Self { data, stride, padded_lines, padded_blocks, tiles: 0 }
    }
}

impl Side {
    #[inline]
    pub fn of(side: &job::Side, extent: &groups::Extent) -> Self {
        Self {
            data: address(side.data),
            scales: Scales::of(&side.scales, extent),
            amax: address(side.amax.data),
            record: address(side.record),
            amax_value: side.amax.value,
            is_gain: side.amax.is_gain.into(),
        }
    }
}

//! Passes that add up each row first: for a norm's statistics, or the gradient of row factors.
//!
//! One thread adds a whole row, in an order that depends on nothing but its length. So neither the
//! number of threads nor the instruction set changes a bit.

use mxcast_core::job::{Epilogue, Pass, Source, Transform};

use crate::region::{Region, for_each_band, for_each_task};
use crate::simd::{LANES, Register};
use crate::{activated, norm};

/// The values of a band that is read again at once. They stay in the second cache meanwhile.
const CACHED: usize = 1 << 15;

/// From this width on, not even the lowest band would stay in a cache.
const LONG_ROW: usize = 1 << 16;

/// Reduces the rows of a running pass, and gives what is left to do to `finish`, region by region.
pub(crate) unsafe fn run<R: Register>(pass: &Pass, finish: &dyn Fn(&Pass, Region)) {
    let Pass { source: source @ Source { extent, .. }, epilogue, amax, .. } = pass;
    let rest = &Pass { source: source.once_reduced(), ..*pass };
    // SAFETY: each band has its own statistics and sums. The pass stays in rows, so `finish` needs
    // those of no other band.
    unsafe {
        let reduce = |band: Region| match &source.transform {
            Some(Transform::Norm(norm)) => norm::measure::<R>(source, norm, band),
            Some(Transform::Factors { gradient: Some(gradient), .. }) => {
                activated::factor_gradients::<R>(source, *gradient, band)
            }
            _ => unreachable!("nothing else reduces rows"),
        };
        if matches!(epilogue, Epilogue::Nothing) && amax[0].is_null() {
            for_each_band(extent, 1, &reduce);
        } else if extent.cols >= LONG_ROW {
            for_each_band(extent, 1, &reduce);
            for_each_task(extent, &|task| finish(rest, task));
        } else {
            let rows = (CACHED / extent.cols.max(1)).max(1).next_multiple_of(LANES);
            for_each_band(extent, LANES, &|task| {
                for band in task.split(rows, task.cols) {
                    reduce(band);
                    finish(rest, band);
                }
            });
        }
    }
}

/// The terms that each lane of a sum takes before it starts afresh. Short chains lose less.
pub(crate) const CHAIN: usize = 32;

/// The sum of `$terms` along a row of `$cols` columns. They are the vector of terms from column
/// `$col` on, of which only the first `$count` are added.
macro_rules! sum_row {
    ($R:ty, $cols:expr, |$col:ident, $count:ident| $terms:expr) => {{
        const STRETCH: usize = $crate::reduce::CHAIN * LANES;
        let (cols, mut total) = ($cols, 0.0_f64);
        for first in (0..cols).step_by(STRETCH) {
            let mut sums = Vector::<$R>::zero();
            for_vectors!(first..cols.min(first + STRETCH), |$col, $count| {
                let terms: Vector<$R> = $terms;
                sums = sums + if $count < LANES { terms.first($count) } else { terms };
            });
            total += f64::from(sums.sum());
        }
        total as f32
    }};
}
pub(crate) use sum_row;

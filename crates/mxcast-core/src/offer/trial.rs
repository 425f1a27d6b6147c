//! One case that a new kernel is tried on: a job whose tensors all lie in one poisoned allocation,
//! between guard bands.

use std::ops::Range;

use super::{Access, Offer, Value, View, operation};
use crate::Float;
use crate::groups::{Extent, GRANULE, Integers, Member, Split};
use crate::job::Job;

const POISON: u8 = 0xA5;
/// Enough to hold the rest of a tile, if a kernel ignores a ragged edge.
const GUARD_BYTES: usize = 64 << 10;

/// The usual shapes to try: one tile, several, ragged ones, the least, and thousands of rows.
pub(super) const SHAPES: [[usize; 2]; 5] =
    [[128, 128], [256, 384], [161, 208], [1, 16], [4224, 128]];

/// The members of a group in the trial whose members have `rows`. Where they are the least, there
/// are more than a warp or a thread block can find in one step.
pub(super) fn member_count(rows: usize) -> usize {
    if rows == 1 { 300 } else { 3 }
}

/// The sizes of `count` members, of which only the first and the last are not empty.
pub(super) fn sizes_at_ends(first: usize, last: usize, count: usize) -> Vec<i64> {
    let mut sizes = vec![0; count];
    (sizes[0], sizes[count - 1]) = (first as i64, last as i64);
    sizes
}

/// The first difference that matters, in words.
pub type Verdict = Result<(), String>;

/// One tensor of a trial.
struct Region {
    name: &'static str,
    view: View,
    access: Access,
    range: Range<usize>,
}

/// A job with its inputs.
pub struct Trial {
    /// What messages call this case.
    pub label: String,
    /// The memory before the job runs.
    pub bytes: Vec<u8>,
    /// The members of a job that was [`divided`](Self::divided).
    pub(super) members: Vec<Member>,
    /// Its pointers only say which tensors there are.
    job: Job<'static>,
    regions: Vec<Region>,
}

impl Trial {
    /// Makes room for the tensors of `job`. Its inputs are to be filled next.
    pub(super) fn new(job: Job<'static>, label: String) -> Self {
        let (mut regions, mut start) = (Vec::new(), GUARD_BYTES);
        for (name, value) in located(&job, Vec::new()).description.arguments {
            let Value::Tensor(view, access) = value else { continue };
            regions.push(Region { name, view, access, range: start..start + view.bytes() });
            start = (start + view.bytes()).next_multiple_of(256) + GUARD_BYTES;
        }
        Self { label, bytes: vec![POISON; start], members: Vec::new(), job, regions }
    }

    /// The same for a job with the extent of `division`, whose sizes are filled in.
    pub(super) fn divided(job: Job<'static>, division: Division) -> Self {
        let Division { extent: Extent { rows, cols, split }, sizes, members } = division;
        let parts = split.map_or(String::new(), |split| format!(" in {} members", split.count));
        let mut trial = Self { members, ..Self::new(job, format!("[{rows}, {cols}]{parts}")) };
        trial.fill_integers("group_sizes", &sizes[0]);
        trial.fill_integers("group_columns", &sizes[1]);
        trial
    }

    fn region(&self, name: &str) -> Option<&Region> {
        self.regions.iter().find(|region| region.name == name)
    }

    /// Sets each element of the tensor `name`, if there is one, to the low bits of a number.
    fn fill(&mut self, name: &str, bits: impl Fn(&View, usize) -> u64) {
        let Some(Region { view, range, .. }) = self.region(name) else { return };
        let (view, range, size) = (*view, range.clone(), view.dtype.bits() / 8);
        for (index, element) in self.bytes[range].chunks_mut(size).enumerate() {
            element.copy_from_slice(&bits(&view, index).to_le_bytes()[..size]);
        }
    }

    /// Fills a tensor of floats from its shape and each element's index.
    pub(super) fn fill_floats(&mut self, name: &str, value: impl Fn([usize; 2], usize) -> f32) {
        self.fill(name, |view, index| float(view).narrow(value(view.shape, index)).into());
    }

    pub(super) fn fill_bytes(&mut self, name: &str, byte: impl Fn(usize) -> u8) {
        self.fill(name, |_, index| byte(index).into());
    }

    pub(super) fn fill_integers(&mut self, name: &str, values: &[i64]) {
        self.fill(name, |_, index| values[index].cast_unsigned());
    }

    /// The job over a copy of [`bytes`](Self::bytes) that lies at `base`.
    pub fn offer(&self, base: *mut u8) -> Offer<'static> {
        let address = |region: &Region| base.wrapping_add(region.range.start);
        located(&self.job, self.regions.iter().rev().map(address).collect())
    }

    /// The job over [`bytes`](Self::bytes), for reading. They need not be aligned.
    pub(super) fn job_on_host(&self) -> Job<'static> {
        self.offer(self.bytes.as_ptr().cast_mut()).job
    }

    /// Compares the memory after the built-in kernel with the memory after a new one.
    pub fn compare(&self, expected: &[u8], found: &[u8]) -> Verdict {
        assert!(expected.len() == self.bytes.len() && found.len() == self.bytes.len());
        if expected == found {
            return Ok(());
        }
        let pair = Pair { trial: self, memory: [expected, found] };
        pair.guards()?;
        let mut job = self.offer(expected.as_ptr().cast_mut()).job;
        let operation = operation(&mut job).expect("only operations have trials");
        // Backwards, so that wrong scales are blamed before the data that they spoil.
        self.regions.iter().rev().try_for_each(|&Region { name, access, .. }| match access {
            Access::Read => pair.identical(name),
            // SAFETY: the job has just been put over the expected memory.
            Access::Write | Access::Update => unsafe { operation.compare(&pair, name) },
        })
    }
}

/// The offer of `job`, with its tensors moved to `addresses`.
fn located(job: &Job<'static>, addresses: Vec<*mut u8>) -> Offer<'static> {
    let mut offer = Offer::new(job);
    offer.description.addresses = addresses;
    operation(&mut offer.job)
        .expect("only operations have trials")
        .describe(&mut offer.description);
    offer
}

fn float(view: &View) -> Float {
    Float::of(view.dtype).expect("the tensor holds floats")
}

/// The extent of a trial: a lone matrix, or a group.
pub(super) struct Division {
    pub extent: Extent,
    /// The rows and the columns of the members, for those that vary.
    sizes: [Vec<i64>; 2],
    pub members: Vec<Member>,
}

impl Division {
    /// An extent of the same kind as `like`, whose first member has about this shape. Its rows are
    /// a multiple of `multiples[0]`; if `like` is ragged, sizes that vary need only be multiples of
    /// `multiples`. Where sizes vary, inner members are empty and some capacity is left over.
    pub fn new(like: &Extent, [rows, cols]: [usize; 2], multiples: [usize; 2]) -> Self {
        let align = if like.is_ragged() { multiples } else { [GRANULE; 2] };
        let count = member_count(rows);
        let split = like.split.map(|split| Split { count, align, ..split });
        let rows = rows.next_multiple_of(multiples[0]);
        let third = rows.min(SHAPES[4][0] / 3);
        // The lowest bit takes a ragged size off the edge of a tile.
        let [high, wide] = [(third, align[0]), (cols, align[1])]
            .map(|(size, align)| (size | usize::from(align < GRANULE)).next_multiple_of(align));
        // A member of whole tiles has no padding, even in a ragged group.
        let last = if high < GRANULE { GRANULE } else { 2 * high };
        let mut sizes = [sizes_at_ends(high, last, count), sizes_at_ends(wide, GRANULE, count)];
        let [rows, cols] = match (split, like.rows_vary(), like.cols_vary()) {
            (None, ..) => [rows, cols],
            (_, false, false) => [count * third, cols],
            (_, true, false) => [high + last + GRANULE, cols],
            (_, false, true) => [high, wide + 2 * GRANULE],
            (_, true, true) => [1, high * wide + (last + high) * GRANULE],
        };
        let [row_sizes, col_sizes] =
            sizes.each_mut().map(|sizes| Integers { data: sizes.as_mut_ptr().cast(), wide: true });
        let on_host = split.map(|Split { count, rows, cols, align }| Split {
            count,
            align,
            rows: rows.and(Some(row_sizes)),
            cols: cols.and(Some(col_sizes)),
        });
        // SAFETY: the sizes are the arrays above.
        let members = unsafe { Extent { rows, cols, split: on_host }.members() }.collect();
        Self { extent: Extent { rows, cols, split }, sizes, members }
    }
}

/// The expected and the found memory of a trial. Methods that give two things keep that order.
pub(super) struct Pair<'a> {
    trial: &'a Trial,
    memory: [&'a [u8]; 2],
}

impl<'a> Pair<'a> {
    pub fn members(&self) -> &[Member] {
        &self.trial.members
    }

    /// The bytes of a tensor, or none if it is absent.
    pub fn bytes(&self, name: &str) -> [&'a [u8]; 2] {
        let range = self.trial.region(name).map_or(0..0, |region| region.range.clone());
        self.memory.map(|memory| &memory[range.clone()])
    }

    /// The expected values of a tensor of floats, or none if it is absent.
    pub fn floats(&self, name: &str) -> Vec<f32> {
        let region = self.trial.region(name);
        region.map_or_else(Vec::new, |region| widen(&region.view, self.bytes(name)[0]).collect())
    }

    fn guards(&self) -> Verdict {
        let ([expected, found], regions) = (self.memory, &self.trial.regions);
        let mut start = 0;
        for (index, Region { name, range, .. }) in regions.iter().enumerate() {
            // A band is blamed on the nearer of its two tensors.
            let next = regions.get(index + 1);
            let end = next.map_or(expected.len(), |next| range.end.midpoint(next.range.start));
            for (band, side) in
                [(start..range.start, "before"), (range.end..end, "past the end of")]
            {
                if expected[band.clone()] != found[band] {
                    return Err(format!("it wrote {side} {name}"));
                }
            }
            start = end;
        }
        Ok(())
    }

    pub fn identical(&self, name: &str) -> Verdict {
        let [expected, found] = self.bytes(name);
        let Some(at) = expected.iter().zip(found).position(|(a, b)| a != b) else { return Ok(()) };
        let is_input = self.trial.region(name).is_some_and(|region| region.access == Access::Read);
        let kind = if is_input { "the input " } else { "" };
        Err(format!("byte {at} of {kind}{name} is {:#04x}, not {:#04x}", found[at], expected[at]))
    }

    /// Compares floats. `tolerance` takes an index and the expected value; `None` allows anything.
    pub fn within(&self, name: &str, tolerance: impl Fn(usize, f32) -> Option<f32>) -> Verdict {
        let Some(Region { view, .. }) = self.trial.region(name) else { return Ok(()) };
        let [expected, found] = self.bytes(name).map(|bytes| widen(view, bytes));
        for (index, (expected, found)) in expected.zip(found).enumerate() {
            if expected.to_bits() != found.to_bits()
                && tolerance(index, expected).is_some_and(|limit| !near(expected, found, limit))
            {
                let (row, col) = (index / view.shape[1], index % view.shape[1]);
                return Err(format!(
                    "element ({row}, {col}) of {name} is {found:e}, not {expected:e}"
                ));
            }
        }
        Ok(())
    }
}

fn widen<'b>(view: &View, bytes: &'b [u8]) -> impl Iterator<Item = f32> + use<'b> {
    let dtype = float(view);
    let bits = |bytes: &[u8]| bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u32::from(byte));
    bytes.chunks(dtype.bytes()).map(move |bytes| dtype.widen(bits(bytes)))
}

/// The distance from the magnitude of `value` to the next larger one of `dtype`.
pub(super) fn step(dtype: Float, value: f32) -> f32 {
    dtype.widen(dtype.narrow(value.abs()) + 1) - dtype.round(value.abs())
}

/// NaN is near nothing.
pub(super) fn near(expected: f32, found: f32, tolerance: f32) -> bool {
    (expected - found).abs() <= tolerance && tolerance.is_finite()
}

//! Running a call on its buffers, and reporting every case that fails.

use std::ops::Index;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use mxcast::Tensor;

use crate::compare::{same_bytes, within_tolerance};
use crate::{Buffer, Memory, POISON, Placement, Target};

static GUARD: LazyLock<usize> = LazyLock::new(|| {
    let parse = |bytes: String| bytes.parse().expect("MXCAST_TEST_GUARD is a number of bytes");
    std::env::var("MXCAST_TEST_GUARD").map_or(1024_usize, parse).next_multiple_of(256)
});

/// Nothing, or what is wrong.
pub type Verdict = Result<(), String>;

type Call = dyn Fn(&Views, Target) -> mxcast::Result<()>;
type Audit = dyn Fn(&Outcome, &Outcome) -> Verdict;

/// A call and its buffers.
pub struct Case {
    label: String,
    /// The buffers as they are before the call.
    pub buffers: Vec<Buffer>,
    call: Box<Call>,
    audits: Vec<Box<Audit>>,
    /// Buffers that may differ from the reference's, but not from one run to the next.
    repeatable: Vec<&'static str>,
}

impl Case {
    /// A case in which `call` gives a request to its target.
    pub fn new(
        label: impl ToString,
        buffers: Vec<Buffer>,
        call: impl Fn(&Views, Target) -> mxcast::Result<()> + 'static,
    ) -> Self {
        let (label, call) = (label.to_string(), Box::new(call));
        let repeatable = vec!["dbias", "rstd", "mean", "row_factors_grad"];
        Self { label, buffers, call, audits: Vec::new(), repeatable }
    }

    /// The same buffers and checks for another call.
    pub fn calling(self, call: impl Fn(&Views, Target) -> mxcast::Result<()> + 'static) -> Self {
        Self { call: Box::new(call), ..self }
    }

    /// Adds a further check of the (expected, found) outcomes.
    pub fn audited(mut self, audit: impl Fn(&Outcome, &Outcome) -> Verdict + 'static) -> Self {
        self.audits.push(Box::new(audit));
        self
    }

    /// Demands that a second run gives the buffer `name` the same bytes. The sums of a pass, along
    /// its rows or its columns, need no saying.
    pub fn repeatable(mut self, name: &'static str) -> Self {
        self.repeatable.push(name);
        self
    }

    /// Makes the call on `target`. A write outside a buffer is an error.
    pub fn observe(&self, target: Target) -> Result<Outcome, String> {
        self.observe_on(&self.buffers, target)
    }

    /// The same with other buffers.
    pub(crate) fn observe_on(&self, buffers: &[Buffer], target: Target) -> Result<Outcome, String> {
        let views = Views(buffers.iter().map(|buffer| Placed::new(buffer, target)).collect());
        (self.call)(&views, target).map_err(|error| format!("{target} failed: {error}"))?;
        views.0.iter().map(Placed::fetch).collect::<Result<_, _>>().map(Outcome)
    }

    fn judge(&self) -> Verdict {
        let expected = self.observe(Target::Reference)?;
        Target::under_test().iter().try_for_each(|&target| {
            let found = self.observe(target)?;
            if self.buffers.iter().all(|buffer| !buffer.bytes.is_empty()) {
                target.confirm_backend()?;
            }
            let mut verdicts: Vec<_> =
                expected.0.iter().zip(&found.0).map(|(a, b)| within_tolerance(a, b)).collect();
            verdicts.extend(self.audits.iter().map(|audit| audit(&expected, &found)));
            let sums: Vec<_> = self.repeatable.iter().filter_map(|name| found.get(name)).collect();
            if !sums.is_empty() {
                let second = self.observe(target)?;
                verdicts.extend(sums.iter().map(|Buffer { name, bytes, .. }| {
                    same_bytes(&format!("{name} of a second run"), bytes, &second[*name].bytes)
                }));
            }
            let faults: Vec<_> = verdicts.into_iter().filter_map(Result::err).collect();
            match faults.is_empty() {
                true => Ok(()),
                false => Err(format!("on {target}:\n    {}", faults.join("\n    "))),
            }
        })
    }
}

/// Compares every case with the reference, and panics with all that differ.
#[track_caller]
pub fn check(cases: impl IntoIterator<Item = impl Into<Case>>) {
    let (mut count, mut failures) = (0, Vec::new());
    for case in cases.into_iter().map(Into::<Case>::into) {
        count += 1;
        let verdict = catch_unwind(AssertUnwindSafe(|| case.judge()));
        if let Err(fault) = verdict.unwrap_or_else(|_| Err("panicked".into())) {
            failures.push(format!("{}\n  {fault}", case.label));
        }
    }
    assert!(count > 0, "the test has no cases");
    assert!(
        failures.is_empty(),
        "{} of {count} cases fail\n{}",
        failures.len(),
        failures.join("\n")
    );
}

/// The buffers after a call, by name.
pub struct Outcome(Vec<Buffer>);

impl Outcome {
    /// The buffer called `name`, if the case has one.
    pub fn get(&self, name: &str) -> Option<&Buffer> {
        self.0.iter().find(|buffer| buffer.name == name)
    }
}

impl Index<&str> for Outcome {
    type Output = Buffer;

    fn index(&self, name: &str) -> &Buffer {
        self.get(name).unwrap_or_else(|| panic!("the case has no {name}"))
    }
}

/// The buffers during a call, by name.
pub struct Views<'a>(Vec<Placed<'a>>);

impl Views<'_> {
    /// The tensor called `name`, if the case has one.
    pub fn get(&self, name: &str) -> Option<Tensor<'_>> {
        self.0.iter().find(|placed| placed.buffer.name == name).map(Placed::tensor)
    }

    /// The tensor called `name`.
    pub fn tensor(&self, name: &str) -> Tensor<'_> {
        self.get(name).unwrap_or_else(|| panic!("the case has no {name}"))
    }

    /// Replaces the bytes of the contiguous buffer called `name`.
    pub fn write(&self, name: &str, bytes: &[u8]) {
        let placed = self.0.iter().find(|placed| placed.buffer.name == name).unwrap();
        assert_eq!((bytes.len(), placed.strides), (placed.buffer.bytes.len(), None), "{name}");
        placed.memory.write(placed.first, bytes);
    }
}

/// A buffer in a target's memory.
struct Placed<'a> {
    buffer: &'a Buffer,
    memory: Memory,
    /// What the memory held before the call.
    image: Vec<u8>,
    first: usize,
    strides: Option<[isize; 2]>,
}

impl<'a> Placed<'a> {
    fn new(buffer: &'a Buffer, target: Target) -> Self {
        let placement =
            if target == Target::Reference { Placement::Aligned } else { buffer.placement };
        let (size, strided) = (buffer.dtype.bits() / 8, placement.strides(&buffer.shape));
        let first = *GUARD
            + match placement {
                Placement::Shifted(bytes) => bytes,
                _ => strided.map_or(0, |(first, _)| first * size),
            };
        let mut image = vec![POISON; first];
        match strided {
            None => image.extend(&buffer.bytes),
            Some((_, [row_stride, col_stride])) => {
                for (index, element) in buffer.bytes.chunks(size).enumerate() {
                    let (row, col) = (index / buffer.shape[1], index % buffer.shape[1]);
                    let step = row as isize * row_stride + col as isize * col_stride;
                    let at = first.wrapping_add_signed(step * size as isize);
                    image.resize(image.len().max(at + size), POISON);
                    image[at..at + size].copy_from_slice(element);
                }
            }
        }
        image.resize(image.len() + *GUARD, POISON);
        let memory = Memory::new(target, image.len());
        memory.write(0, &image);
        Self { buffer, memory, image, first, strides: strided.map(|(_, strides)| strides) }
    }

    fn tensor(&self) -> Tensor<'_> {
        let Buffer { dtype, shape, .. } = self.buffer;
        self.memory.tensor(self.first, *dtype, shape, self.strides.as_ref().map(|s| &s[..]))
    }

    /// Reads the buffer back. A strided one is an input, so none of it may change.
    fn fetch(&self) -> Result<Buffer, String> {
        let (mut after, mut buffer) = (self.memory.read(0, self.image.len()), self.buffer.clone());
        if self.strides.is_none() {
            let inside = self.first..self.first + buffer.bytes.len();
            buffer.bytes.copy_from_slice(&after[inside.clone()]);
            after[inside.clone()].copy_from_slice(&self.image[inside]);
        }
        let Buffer { name, bytes, .. } = &buffer;
        let what = format!("OUTSIDE {name} (at {}..{})", self.first, self.first + bytes.len());
        same_bytes(&what, &self.image, &after).map(|()| buffer)
    }
}

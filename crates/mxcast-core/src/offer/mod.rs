//! A plan's main job as registered kernels see it.
//!
//! Each kind of job that can be offered implements [`Operation`]: it describes itself by names,
//! supplies its trials, and says how results compare. Every protocol and the verifier work from
//! that alone.

mod cast;
mod description;
mod linear;
mod pass;
mod pass_trials;
mod source;
mod stored;
mod trial;
mod values;

pub use description::{Access, Description, Setting, Value, View};
pub use trial::{Trial, Verdict};

use self::trial::Pair;
use crate::job::{Job, Plan};

const EMPTY: &str = "backends are not given empty tensors";

/// A job that a registered kernel can run.
trait Operation {
    /// States the job's name, options and arguments. It must pass on every pointer that the job
    /// uses, since that is how a trial moves the job to its own memory.
    fn describe(&mut self, description: &mut Description);

    /// Takes out what a kernel need not be bothered with, and returns a built-in job that does it
    /// beforehand. An error is the reason why the job is not offered.
    fn simplify(&mut self, _plan: &Plan) -> Result<Option<Job<'static>>, &'static str> {
        Ok(None)
    }

    /// Jobs that take the same kernel as this one, with their inputs. One should have thousands of
    /// rows. With `optional_noop`, the kernel serves calls with a noop flag and calls without.
    fn trials(&self, optional_noop: bool) -> Vec<Trial>;

    /// Whether a kernel's output `name` is close enough to the built-in kernel's.
    ///
    /// # Safety
    /// This job must be the trial's, over the expected memory of `pair`.
    unsafe fn compare(&self, pair: &Pair, name: &str) -> Verdict {
        pair.identical(name)
    }
}

/// The job as an operation, unless it only serves others.
fn operation<'j>(job: &'j mut Job) -> Option<&'j mut dyn Operation> {
    match job {
        Job::Pass(pass) => Some(pass),
        Job::Decode(decode) => Some(decode),
        Job::Linear(linear) => Some(linear),
        Job::Relayout(relayout) => Some(relayout),
        Job::SumBias(_) | Job::Clear(_) | Job::Upload(_) | Job::Gather(_) | Job::Offsets(_) => None,
    }
}

/// A job with its description. Making one allocates nothing.
pub struct Offer<'a> {
    /// What a kernel must do.
    pub job: Job<'a>,
    /// The same, by names.
    pub description: Description,
    /// What was taken out of the job.
    chore: Option<Job<'static>>,
}

impl<'a> Offer<'a> {
    /// An offer of `job` that is not described yet.
    #[inline]
    pub fn new(job: &Job<'a>) -> Self {
        Self { job: *job, description: Description::default(), chore: None }
    }

    /// Describes the job, which is the main one of `plan`, or says why no backend is concerned.
    pub fn describe(&mut self, plan: &Plan) -> Result<(), &'static str> {
        if self.job.extent().is_some_and(|extent| extent.is_empty()) {
            return Err(EMPTY);
        }
        let operation = operation(&mut self.job).ok_or("this call is not offered to backends")?;
        match operation.simplify(plan) {
            Ok(chore) => self.chore = chore,
            Err(reason) => self.description.require(false, reason),
        }
        operation.describe(&mut self.description);
        Ok(())
    }

    /// The built-in jobs that must run just before the kernel.
    #[inline]
    pub fn chores(&self) -> impl Iterator<Item = &Job<'_>> + Clone {
        self.description.clear_padding.iter().chain(&self.chore)
    }

    /// The trials that a kernel for this offer must pass. With `optional_noop` they have a noop
    /// flag now and then; otherwise their arguments are exactly this offer's.
    pub fn trials(&self, optional_noop: bool) -> Vec<Trial> {
        operation(&mut { self.job }).map_or_else(Vec::new, |job| job.trials(optional_noop))
    }
}

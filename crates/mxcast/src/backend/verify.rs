//! The trials that a new kernel must pass before its first use.
//!
//! The operation supplies them. They run on private tensors, through the same path as a real call.
//! What they should give comes from the built-in CPU kernel, which the GPU's matches.

use mxcast_core::job::Plan;
use mxcast_core::offer::{Offer, Trial};
use mxcast_core::{Device, Stream};

use super::call;
use super::protocol::{Failure, OperationKernel, Outcome};
use crate::processor::Processor;

/// Whether `kernel` does what the built-in kernel does. It may decline trials, but not all.
pub(super) fn check(
    kernel: &dyn OperationKernel,
    trials: &[Trial],
    processor: &Processor,
) -> Result<(), Failure> {
    let mut has_run = false;
    for trial in trials {
        let outcome = check_one(kernel, trial, processor);
        has_run |= outcome
            .map_err(|failure| failure.after(format_args!("on {}, ", trial.label)))?
            == Outcome::Ran;
    }
    let labels: Vec<_> = trials.iter().map(|trial| trial.label.as_str()).collect();
    let untested = || Failure::new(format_args!("it declined every trial: {}", labels.join(", ")));
    has_run.then_some(()).ok_or_else(untested)
}

fn check_one(
    kernel: &dyn OperationKernel,
    trial: &Trial,
    processor: &Processor,
) -> Result<Outcome, Failure> {
    // SAFETY: `run` gives each offer for its processor, over memory that outlives the closure.
    let (outcome, found) = run(trial, processor, |offer| unsafe {
        call::run(&Plan::default(), offer, kernel, processor)?
    })?;
    let cpu = Processor::enter(Device::Cpu, Stream::DEFAULT)?;
    let ((), expected) = run(trial, &cpu, |offer| {
        let main = (outcome == Outcome::Ran).then_some(&offer.job);
        // SAFETY: as above.
        Ok(unsafe { cpu.run_all(offer.chores().chain(main)) }?)
    })?;
    match outcome {
        Outcome::Ran => trial.compare(&expected, &found).map_err(Failure::Error)?,
        Outcome::Declined if expected == found => {}
        Outcome::Declined => return Err(Failure::new("it wrote something, and then declined")),
    }
    Ok(outcome)
}

/// Runs `work` on a copy of the trial's memory on `processor`, and reads that back.
fn run<T>(
    trial: &Trial,
    processor: &Processor,
    work: impl FnOnce(&Offer<'static>) -> Result<T, Failure>,
) -> Result<(T, Vec<u8>), Failure> {
    let mut bytes = trial.bytes.clone();
    let mut memory = processor.scratch(bytes.len())?;
    let base = memory.as_mut_ptr();
    // SAFETY: the memory has the trial's size, and is freed after the work that is queued on it.
    unsafe {
        processor.write(base, &bytes)?;
        let result = work(&trial.offer(base))?;
        processor.read(&mut bytes, base)?;
        Ok((result, bytes))
    }
}

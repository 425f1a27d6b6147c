//! Running a registered kernel, and the built-in work around it.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use arrayvec::ArrayVec;
use mxcast_core::Result;
use mxcast_core::job::Plan;
use mxcast_core::offer::{Description, Offer, Value};

use super::protocol::{Argument, Failure, OperationKernel, Outcome};
use crate::processor::Processor;

/// Runs `plan` with `kernel` in place of its main job. The inner error is the kernel's own.
///
/// # Safety
/// The plan and the offer of its main job must be for `processor`, and their tensors still borrowed.
pub(super) unsafe fn run(
    plan: &Plan,
    offer: &Offer,
    kernel: &dyn OperationKernel,
    processor: &Processor,
) -> Result<Result<Outcome, Failure>> {
    // SAFETY: the caller vouches for the plan, and chores write only what its main job does.
    unsafe {
        if plan.only_job().is_some() && offer.chores().next().is_none() {
            return Ok(launch(&offer.description, kernel, processor));
        }
        let [before, after] = plan.around_main();
        after.clone().try_for_each(|job| processor.load(job))?;
        if plan.updates_before_main() {
            // Once the residual has changed, the call must be able to end without this kernel.
            plan.resumed().try_for_each(|job| processor.load(job))?;
        }
        processor.run_all(before.chain(offer.chores()))?;
        let outcome = launch(&offer.description, kernel, processor);
        if matches!(outcome, Ok(Outcome::Ran)) {
            processor.run_all(after)?;
        }
        Ok(outcome)
    }
}

fn launch(
    description: &Description,
    kernel: &dyn OperationKernel,
    processor: &Processor,
) -> Result<Outcome, Failure> {
    let mut tensors = [const { None }; Description::ROOM];
    let mut arguments = ArrayVec::<_, { Description::ROOM + 1 }>::new();
    for ((_, value), tensor) in description.arguments.iter().zip(&mut tensors) {
        arguments.push(match value {
            Value::Tensor(view, _) => {
                Argument::Tensor(tensor.insert(view.export(processor.device())))
            }
            Value::Integer(integer) => Argument::Integer(*integer),
            Value::Number(number) => Argument::Number(*number),
        });
    }
    arguments.push(Argument::Stream(processor.stream()));
    call_out(|| kernel.launch(&arguments))
}

thread_local! {
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is in the code of a backend or its kernel.
#[inline]
pub(super) fn is_inside_backend() -> bool {
    INSIDE.get()
}

/// Runs a backend's code, and turns a panic into a failure.
pub(super) fn call_out<T>(code: impl FnOnce() -> Result<T, Failure>) -> Result<T, Failure> {
    let outer = INSIDE.replace(true);
    let result = catch_unwind(AssertUnwindSafe(code));
    INSIDE.set(outer);
    result.unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(Failure::new(format_args!("panicked: {text}")))
    })
}

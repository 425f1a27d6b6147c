//! The jobs of one request, in the order in which they run.

use crate::job::Job;
use crate::{Checked, Device, limits};

/// A job's place in a plan. A plan has at most one job for each, so it cannot run out of room.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// Zeroes what a later job accumulates into.
    Clear,
    /// Computes something that the main job reads, such as NVFP4's amax.
    Prepare,
    /// Does what the call is named for. A registered kernel can take this job's place.
    Main,
    /// Completes a result from what the main job has written, such as the column sums.
    Finish,
}

/// The jobs of one request, to be run in order on one device.
#[derive(Debug, Default)]
pub struct Plan<'a> {
    device: Option<Device>,
    jobs: [Option<Job<'a>>; Stage::Finish as usize + 1],
}

impl<'a> Plan<'a> {
    /// Where the jobs run. A request whose tensors are all empty has none, and reports the CPU.
    pub fn device(&self) -> Device {
        self.device.unwrap_or(Device::Cpu)
    }

    /// The jobs, in order.
    #[inline]
    pub fn jobs(&self) -> impl DoubleEndedIterator<Item = &Job<'a>> + Clone {
        self.jobs.iter().flatten()
    }

    /// The jobs before the main one, and those after it.
    #[inline]
    pub fn around_main(&self) -> [impl Iterator<Item = &Job<'a>> + Clone; 2] {
        let (before, rest) = self.jobs.split_at(Stage::Main as usize);
        [before, &rest[1..]].map(|jobs| jobs.iter().flatten())
    }

    /// The job of one stage. A call with no values has no main job.
    #[inline]
    pub fn job(&self, stage: Stage) -> Option<&Job<'a>> {
        self.jobs[stage as usize].as_ref()
    }

    #[inline(always)]
    pub(crate) fn set(&mut self, stage: Stage, job: Job<'a>) {
        debug_assert!(self.job(stage).is_none(), "{stage:?} has a job already");
        self.jobs[stage as usize] = Some(job);
    }

    /// Completes the plan with the device of its tensors, which must be able to run every job.
    #[inline(always)]
    pub(crate) fn place(&mut self, device: Option<Device>) -> Checked {
        self.device = device;
        match device {
            Some(Device::Cuda(_)) => self.jobs().try_for_each(limits::check_for_gpu),
            _ => Ok(()),
        }
    }
}

//! The jobs of one request, in the order in which they run.

use crate::job::{Clear, Epilogue, Floats, Job, Pass, Source, Transform};
use crate::{Checked, Device, limits};

/// A job's place in a plan. A plan has at most one job for each, so it cannot run out of room.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// Zeroes what a later job accumulates into.
    Clear,
    /// [Reduces rows](Source::reduces_rows), if the next pass cannot do that on its way.
    Reduce,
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

    /// The main job, if there is no other.
    #[inline(always)]
    pub fn only_job(&self) -> Option<&Job<'a>> {
        if let [None, None, None, main, None] = &self.jobs { main.as_ref() } else { None }
    }

    /// The jobs before the main one, and those after it.
    #[inline]
    pub fn around_main(&self) -> [impl Iterator<Item = &Job<'a>> + Clone; 2] {
        let (before, rest) = self.jobs.split_at(Stage::Main as usize);
        [before, &rest[1..]].map(|jobs| jobs.iter().flatten())
    }

    /// What must still run if the jobs before the main one have, and its kernel gave up. Those are
    /// not repeated, since one may have updated a residual; but what the main job accumulates into
    /// is cleared again.
    pub fn resumed(&self) -> impl Iterator<Item = &Job<'a>> + Clone {
        let clear = self.job(Stage::Clear).filter(|_| self.job(Stage::Prepare).is_none());
        clear.into_iter().chain(self.jobs[Stage::Main as usize..].iter().flatten())
    }

    /// Whether a job before the main one replaces a residual with its sum.
    #[inline]
    pub fn updates_before_main(&self) -> bool {
        [Stage::Reduce, Stage::Prepare].into_iter().any(|stage| match self.job(stage) {
            Some(Job::Pass(Pass {
                source: Source { transform: Some(Transform::Norm(norm)), .. },
                ..
            })) => norm.residual.is_some_and(|residual| residual.is_in_place()),
            _ => false,
        })
    }

    /// The job of one stage. A call with no values has no main job.
    #[inline]
    pub fn job(&self, stage: Stage) -> Option<&Job<'a>> {
        self.jobs[stage as usize].as_ref()
    }

    /// One job that does the work of all, for an NVFP4 cast that finds its amax first: if that is
    /// each row's, or that of a matrix of at most `small` values.
    #[inline]
    pub fn fused(&self, small: usize) -> Option<Job<'a>> {
        /// A row is one thread block's work, so a few very long ones are better shared out.
        const LONG_ROW: usize = 1 << 16;
        const MANY_ROWS: usize = 256;
        let (Job::Pass(amax), Job::Pass(cast)) =
            (self.job(Stage::Prepare)?, self.job(Stage::Main)?)
        else {
            return None;
        };
        let Epilogue::Blocks(blocks) = &cast.epilogue else { return None };
        let source = match self.job(Stage::Reduce) {
            Some(Job::Pass(first)) => &first.source,
            _ => &amax.source,
        };
        let (extent, reduces) = (&source.extent, source.reduces_rows());
        let fits = match blocks.scheme.row_scaled {
            true if extent.rows >> limits::DIMENSION_BITS != 0 => false,
            true => reduces || extent.cols <= LONG_ROW || extent.rows >= MANY_ROWS,
            false => {
                let is_plain = !reduces && extent.split.is_none() && amax.amax[1].is_null();
                is_plain && extent.rows * extent.cols <= small
            }
        };
        (fits && cast.config().stays_in_rows()).then_some(Job::Pass(Pass {
            source: *source,
            finds_amax: true,
            ..*cast
        }))
    }

    /// One pass that does the work of all, for a cast in tiles whose rows are first added up for
    /// the gradient of their factors.
    #[inline]
    pub fn with_gradient_fused(&self) -> Option<Pass> {
        let [None, Some(Job::Pass(sums)), None, Some(Job::Pass(cast)), None] = &self.jobs else {
            return None;
        };
        let has_factors = matches!(sums.source.transform, Some(Transform::Factors { .. }));
        let is_1d = matches!(&cast.epilogue, Epilogue::Blocks(blocks) if !blocks.scheme.block_2d);
        (has_factors && is_1d && !cast.config().dbias)
            .then_some(Pass { source: sums.source, ..*cast })
    }

    /// Has the rows of `source`, which every pass so far reads, reduced once: by the first pass if
    /// it stays in rows, and otherwise by a pass before it.
    #[cold]
    pub(crate) fn reduce_rows_once(&mut self, source: &Source) {
        let passes = self.jobs.iter_mut().filter_map(|job| match job {
            Some(Job::Pass(pass)) => Some(pass),
            _ => None,
        });
        let mut is_done = false;
        for (index, pass) in passes.enumerate() {
            if index == 0 && pass.config().stays_in_rows() && !source.extent.is_empty() {
                is_done = true;
            } else {
                pass.source = source.once_reduced();
            }
        }
        let noop = std::ptr::null();
        match source.transform {
            _ if is_done || source.extent.rows == 0 => {}
            // A sum of no terms.
            Some(Transform::Factors { gradient: Some(Floats { data, dtype }), .. })
                if source.extent.cols == 0 =>
            {
                let ranges = [(data, source.extent.rows * dtype.bytes()), (data, 0)];
                self.set(Stage::Reduce, Job::Clear(Clear { ranges, noop }));
            }
            _ => self.set(Stage::Reduce, Job::Pass(Pass::of(*source, noop))),
        }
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
        match (device, self.only_job()) {
            (Some(Device::Cuda(_)), Some(job)) => limits::check_for_gpu(job),
            (Some(Device::Cuda(_)), None) => self.check_all_for_gpu(),
            _ => Ok(()),
        }
    }

    #[inline(never)]
    fn check_all_for_gpu(&self) -> Checked {
        self.jobs().try_for_each(limits::check_for_gpu)
    }
}

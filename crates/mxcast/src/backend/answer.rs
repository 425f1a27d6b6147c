//! Asking one backend for a kernel, once, and remembering what came of it.
//!
//! A thread never waits for another's backend, which may need a lock that the first one holds,
//! such as Python's GIL. It finds a marker instead, and uses the built-in kernel for now.

use std::{fmt, process};

use mxcast_core::offer::Offer;
use mxcast_core::{Device, Error, Result};

use super::call::call_out;
use super::casts::{Backend, Config, Translated};
use super::protocol::{Failure, OperationBackend, OperationConfig, OperationKernel, Presence};
use super::verify;
use crate::cache::Generation;
use crate::lock::{Locked, LockedMap};
use crate::processor::Processor;
use crate::text::{intern, warn};

/// A backend, and the configuration in its protocol.
#[derive(Clone, Copy)]
pub(super) enum Question<'a> {
    Cast(&'a dyn Backend, Config, &'a OperationConfig),
    Operation(&'a dyn OperationBackend, &'a OperationConfig),
}

impl Question<'_> {
    pub fn presence(&self) -> Presence {
        match self {
            Self::Cast(backend, config, _) => backend.presence(config),
            Self::Operation(backend, _) => backend.presence(),
        }
    }

    pub fn verifies(&self) -> bool {
        match self {
            Self::Cast(backend, ..) => backend.verify(),
            Self::Operation(backend, _) => backend.verify(),
        }
    }

    /// Questions with the same key have the same answer.
    fn key(&self) -> u64 {
        match self {
            Self::Cast(_, config, _) => config.key.get().into(),
            Self::Operation(_, config) => config.key,
        }
    }

    fn build(&self) -> Result<Option<Box<dyn OperationKernel>>, Failure> {
        match self {
            Self::Cast(backend, config, general) => Ok(backend
                .build(config)?
                .map(|kernel| Box::new(Translated::new(kernel, general)) as _)),
            Self::Operation(backend, config) => backend.build(config),
        }
    }
}

impl fmt::Display for Question<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cast(_, config, _) => config.fmt(f),
            Self::Operation(_, config) => config.fmt(f),
        }
    }
}

/// What one backend answered.
#[derive(Clone, Copy)]
pub(super) enum Answer {
    /// Nothing yet, for this reason.
    Open(&'static str),
    Refused(&'static str),
    Accepted(&'static Accepted),
}

#[derive(Clone, Copy)]
enum Entry {
    /// The marker of a thread that is asking now, with the id of its process.
    InFlight(u32),
    Known(Answer),
}

/// A kernel that has earned its place.
pub(super) struct Accepted {
    pub backend: &'static str,
    pub kernel: Box<dyn OperationKernel>,
    /// The reason for a call that it declines.
    pub declined: &'static str,
    /// What messages call it.
    title: String,
    /// Why it was retired.
    failure: Locked<Option<&'static str>>,
}

impl Accepted {
    pub fn failure(&self) -> Option<&'static str> {
        self.failure.with(|failure| *failure)
    }

    /// Keeps later calls away from the kernel, and returns the reason.
    #[cold]
    pub fn retire(&self, error: &str) -> &'static str {
        let reason = intern(&format!("{} failed: {error}", self.title));
        if self.failure.with(|failure| failure.replace(reason)).is_none() {
            warn(format_args!("{reason}; it is retired, and will not be used again"));
        }
        Generation::advance();
        reason
    }
}

/// One backend's answers, by device, key and edition.
#[derive(Default)]
pub(super) struct Answers(LockedMap<(Device, u64, usize), Entry>);

impl Answers {
    /// The answer of the backend `name`, which is asked if no thread has done so yet. A thread that
    /// `insists` cannot fall back, so it asks even while another does.
    pub fn get(
        &self,
        name: &'static str,
        (question, edition): (Question, usize),
        insists: bool,
        offer: &Offer,
        processor: &Processor,
    ) -> Result<Answer> {
        let (key, here) = ((processor.device(), question.key(), edition), process::id());
        let is_capturing = processor.is_capturing()?;
        let known = self.0.with(|entries| match entries.get(&key) {
            Some(Entry::Known(answer)) => Some(*answer),
            // That thread is gone, and may have taken the locks of the backend with it.
            Some(&Entry::InFlight(process)) if process != here => Some(Answer::Refused(
                "another thread was building its kernel when this process was forked",
            )),
            Some(Entry::InFlight(_)) if !insists => {
                Some(Answer::Open("another thread is building its kernel"))
            }
            _ if is_capturing => Some(Answer::Open(
                "it is not asked during graph capture; make the call once beforehand",
            )),
            _ => {
                entries.insert(key, Entry::InFlight(here));
                None
            }
        });
        if let Some(answer) = known {
            return Ok(answer);
        }
        let answer = processor.outside_capture(|| build(name, question, offer, processor));
        self.0.with(|entries| match (entries.get(&key), answer) {
            (Some(Entry::Known(first)), Ok(_)) => Ok(*first),
            (Some(Entry::Known(_)), interrupted) => interrupted,
            (_, answer) => {
                entries.remove(&key);
                answer.inspect(|&answer| _ = entries.insert(key, Entry::Known(answer)))
            }
        })
    }
}

/// Has a backend build a kernel, and tries that. The only error is an interruption.
fn build(
    name: &'static str,
    question: Question,
    offer: &Offer,
    processor: &Processor,
) -> Result<Answer> {
    let attempt = || {
        let built = call_out(|| question.build());
        let kernel =
            built.map_err(|failure| failure.after(format_args!("failed to build {question}: ")))?;
        let kernel = kernel.ok_or_else(|| Failure::new(format_args!("declined {question}")))?;
        if question.verifies() {
            let optional_noop = matches!(question, Question::Cast(..));
            call_out(|| verify::check(&*kernel, &offer.trials(optional_noop), processor)).map_err(
                |failure| {
                    failure.after(format_args!("its kernel for {question} failed verification: "))
                },
            )?;
        }
        Ok(kernel)
    };
    match attempt() {
        Err(Failure::Interrupted) => Err(Error::Interrupted),
        Err(Failure::Error(reason)) => Ok(Answer::Refused(intern(&reason))),
        Ok(kernel) => {
            let title = format!("{name}: its kernel for {question}");
            let (declined, failure) =
                (intern(&format!("{title} declined this call")), Locked::new(None));
            let accepted = Accepted { backend: name, kernel, declined, title, failure };
            Ok(Answer::Accepted(Box::leak(Box::new(accepted))))
        }
    }
}

//! Choosing a registered kernel for a call, or the reason for running none.

use std::sync::Arc;

use mxcast_core::job::{Job, Plan};
use mxcast_core::offer::Offer;
use mxcast_core::{Device, Error, Result};

use super::answer::{Accepted, Answer, Question};
use super::call::{self, is_inside_backend};
use super::casts::Config;
use super::protocol::{Failure, OperationConfig, Outcome, Presence};
use super::registry::{self, BUILT_IN, Factories, Registration};
use crate::cache::{Generation, Memo, Site};
use crate::key::Key;
use crate::lock::LockedMap;
use crate::processor::Processor;
use crate::switch::selected;
use crate::text::intern;

/// What came of offering a call to the backends.
pub(crate) enum Served {
    /// A registered kernel ran the whole plan.
    By { backend: &'static str, reason: &'static str },
    /// Nothing has run, for this reason.
    Not(&'static str),
    /// The jobs before the main one have run, and then the kernel gave up, for this reason.
    Partly(&'static str),
}

/// All that a choice depends on, besides the backends. Texts are told apart by their addresses.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Situation {
    site: Site,
    form: u32,
    obstacle: usize,
    selected: usize,
}

/// What all backends together answered.
#[derive(Clone, Copy)]
struct Choice {
    made_in: Generation,
    kernel: Option<&'static Accepted>,
    /// Says whether a backend that was missing has appeared.
    has_appeared: Option<&'static (dyn Fn() -> bool + Sync)>,
    reason: &'static str,
}

static CHOICES: LockedMap<Situation, Choice> = LockedMap::empty();

thread_local! {
    static MEMO: Memo<Situation, Choice> = const { Memo::new() };
}

impl Situation {
    #[inline]
    fn slot(self) -> usize {
        self.site.slot(self.form ^ (self.obstacle ^ self.selected) as u32)
    }

    /// The choice, if one was made in `generation`.
    #[inline]
    fn choice(self, generation: Generation) -> Option<Choice> {
        let is_fresh = |choice: &Choice| choice.made_in == generation;
        MEMO.with(|memo| memo.get(self.slot(), self)).filter(is_fresh).or_else(|| {
            let choice = CHOICES.with(|choices| choices.get(&self).copied()).filter(is_fresh)?;
            MEMO.with(|memo| memo.set(self.slot(), self, choice));
            Some(choice)
        })
    }

    fn remember(self, choice: Choice) {
        CHOICES.with(|choices| choices.insert(self, choice));
        MEMO.with(|memo| memo.set(self.slot(), self, choice));
    }
}

/// Runs `plan` with a registered kernel in place of its `main` job, if there is one.
///
/// # Safety
/// The plan must be for `processor`, and its tensors still borrowed.
#[inline(never)]
pub(crate) unsafe fn offer(
    plan: &Plan,
    main: &Job,
    site: Site,
    processor: &Processor,
) -> Result<Served> {
    let only = selected();
    if is_inside_backend() {
        return Ok(Served::Not("the cast was made inside a backend"));
    }
    if only == Some(BUILT_IN) {
        return Ok(Served::Not("the built-in kernels are selected"));
    }
    let mut offer = Offer::new(main);
    if let Err(reason) = offer.describe(plan) {
        return Ok(Served::Not(reason));
    }
    // SAFETY: passed on from the caller.
    match (unsafe { serve(plan, &offer, site, only, processor)? }, only) {
        (Served::Partly(reason), Some(name)) if plan.updates_before_main() => {
            let warning = "the residual has been updated, so the call must not be repeated";
            Err(Error::Unavailable(format!(
                "backend {name:?} did not serve the call: {reason}; {warning}"
            )))
        }
        (Served::Not(reason) | Served::Partly(reason), Some(name)) => {
            Err(Error::Unavailable(format!("backend {name:?} did not serve the call: {reason}")))
        }
        (served, _) => Ok(served),
    }
}

/// Chooses among all backends, or takes `only` one, and runs the kernel.
///
/// # Safety
/// As for [`call::run`].
#[inline]
unsafe fn serve(
    plan: &Plan,
    offer: &Offer,
    site: Site,
    only: Option<&'static str>,
    processor: &Processor,
) -> Result<Served> {
    let description = &offer.description;
    let address = |text: Option<&str>| text.map_or(0, |text| text.as_ptr().addr());
    let (form, obstacle) = (description.form, address(description.obstacle));
    let situation = Situation { site, form, obstacle, selected: address(only) };
    let generation = Generation::current();
    let Choice { kernel, reason, .. } = match situation.choice(generation) {
        Some(choice) if !choice.has_appeared.is_some_and(|has_appeared| has_appeared()) => choice,
        _ => ask_all(offer, situation, only, generation, processor)?,
    };
    let Some(accepted) = kernel else { return Ok(Served::Not(reason)) };
    // SAFETY: passed on from the caller.
    match unsafe { call::run(plan, offer, &*accepted.kernel, processor)? } {
        Ok(Outcome::Ran) => Ok(Served::By { backend: accepted.backend, reason }),
        Ok(Outcome::Declined) => Ok(Served::Partly(accepted.declined)),
        Err(Failure::Interrupted) => Err(Error::Interrupted),
        Err(Failure::Error(error)) => match accepted.retire(&error) {
            reason if description.updates_in_place() => Err(Error::Unavailable(format!(
                "{reason}; the call updates a tensor in place, so it cannot be redone"
            ))),
            reason => Ok(Served::Partly(reason)),
        },
    }
}

/// `config` in a protocol of the backend, or why there is none.
fn question<'a>(
    registration: &'a Registration,
    config: &'a OperationConfig,
    key: Key,
) -> Result<Question<'a>, String> {
    match (&registration.factories, Config::new(config, key)) {
        (Factories::Casts(backend) | Factories::Both(backend, _), Ok(cast)) => {
            Ok(Question::Cast(&**backend, cast, config))
        }
        (Factories::Operations(backend) | Factories::Both(_, backend), _) => {
            Ok(Question::Operation(&**backend, config))
        }
        (Factories::Casts(_), Err(reason)) => Err(reason),
    }
}

/// A test of whether the backend has appeared. It is kept for good, and allocates nothing.
fn watch(
    registration: Arc<Registration>,
    config: OperationConfig,
    key: Key,
) -> Option<&'static (dyn Fn() -> bool + Sync)> {
    let (registration, config) = Box::leak(Box::new((registration, config)));
    let question = question(registration, config, key).ok()?;
    Some(Box::leak(Box::new(move || !matches!(question.presence(), Presence::Awaited(_)))))
}

/// Asks the backends in turn, and remembers the choice unless an answer is still open.
#[cold]
fn ask_all(
    offer: &Offer,
    situation: Situation,
    only: Option<&str>,
    generation: Generation,
    processor: &Processor,
) -> Result<Choice> {
    let Situation { site, .. } = situation;
    let config = OperationConfig::new(&offer.description, site, processor.sm());
    let (mut kernel, mut awaited, mut settled, mut notes) = (None, None, true, Vec::new());
    for registration in registry::snapshot() {
        let Registration { name, answers, .. } = &*registration;
        if only.is_some_and(|only| only != *name) {
            continue;
        }
        let question = match question(&registration, &config, site.key) {
            Ok(question) => question,
            Err(reason) => {
                notes.push(format!("{name}: {reason}"));
                continue;
            }
        };
        let answer = match (question.presence(), offer.description.obstacle) {
            (Presence::Unconcerned, _) => continue,
            (_, Some(reason)) | (Presence::Gone(reason), _) => Answer::Refused(reason),
            (Presence::Awaited(reason), _) => {
                awaited = Some(Arc::clone(&registration));
                Answer::Refused(reason)
            }
            (Presence::Present { edition }, None) => {
                match answers.get(name, (question, edition), only.is_some(), offer, processor)? {
                    answer if registration.is_current() => answer,
                    _ => Answer::Open("it was removed while it built a kernel"),
                }
            }
        };
        let note = match answer {
            Answer::Open(reason) | Answer::Refused(reason) => reason,
            Answer::Accepted(accepted) => {
                if let Some(failure) = accepted.failure() {
                    notes.push(failure.to_owned());
                    continue;
                }
                kernel = Some(accepted);
                if question.verifies() {
                    "its kernel was verified"
                } else {
                    "its kernel is trusted"
                }
            }
        };
        notes.push(format!("{name}: {note}"));
        settled = !matches!(answer, Answer::Open(_));
        if kernel.is_some() || !settled {
            break;
        }
    }
    let reason = match notes.is_empty() {
        true => "no backend is registered for this call",
        false => intern(&notes.join("; ")),
    };
    let mut choice = Choice { made_in: generation, kernel, has_appeared: None, reason };
    if settled {
        let awaited = awaited.filter(|_| kernel.is_none());
        choice.has_appeared = awaited.and_then(|awaited| watch(awaited, config, site.key));
        situation.remember(choice);
    }
    Ok(choice)
}

/// The key and the lookup of a warm call by themselves, for the benchmark.
pub fn has_chosen_on_cpu(job: &Job) -> bool {
    let site = Site { device: Device::Cpu, key: Key::new(&job.config(), 0) };
    let situation = Situation { site, form: 0, obstacle: 0, selected: 0 };
    std::hint::black_box(situation.choice(Generation::current())).is_some()
}

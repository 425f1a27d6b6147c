//! The backends, in the order in which they are asked.

use std::marker::PhantomData;
use std::mem;
use std::sync::Arc;

use mxcast_core::{Error, Result};

use super::answer::Answers;
use super::casts::Backend;
use super::protocol::OperationBackend;
use crate::cache::Generation;
use crate::lock::Locked;
use crate::switch::select;
use crate::text::intern;

/// What [`use_backend`] calls the built-in kernels.
pub(super) const BUILT_IN: &str = "builtin";

/// A backend's place in the order. Within a rank, the newest is asked first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    /// From [`register_backend`].
    User,
    /// The factory under TransformerEngine's global name.
    Global,
    /// What comes with mxcast.
    Bundled,
}

/// The protocols that a backend speaks.
pub enum Factories {
    /// Protocol 1.
    Casts(Box<dyn Backend>),
    /// Protocol 2.
    Operations(Box<dyn OperationBackend>),
    /// Protocol 1 for the calls that it can express, and protocol 2 for the others.
    Both(Box<dyn Backend>, Box<dyn OperationBackend>),
}

/// A backend under its name. Its answers go when it does.
pub(super) struct Registration {
    pub name: &'static str,
    pub factories: Factories,
    pub answers: Answers,
    rank: Rank,
}

static BACKENDS: Locked<Vec<Arc<Registration>>> = Locked::new(Vec::new());

/// Adds a [backend](crate::backend) for casts, which is asked before all earlier ones.
///
/// It replaces any backend of that name, whose kernels and refusals are then forgotten. Other
/// threads may cast meanwhile: a cast that has begun finishes with the kernel that it chose.
///
/// # Errors
/// The name must not be empty, `"cpu"` or `"cuda"`.
pub fn register_backend(name: &str, backend: impl Backend) -> Result<()> {
    register_at(Rank::User, name, Factories::Casts(Box::new(backend)))
}

/// As [`register_backend`], for a backend that is offered every operation.
///
/// # Errors
/// The name must not be empty, `"cpu"` or `"cuda"`.
pub fn register_operation_backend(name: &str, backend: impl OperationBackend) -> Result<()> {
    register_at(Rank::User, name, Factories::Operations(Box::new(backend)))
}

/// Adds a backend at the front of its rank.
pub fn register_at(rank: Rank, name: &str, factories: Factories) -> Result<()> {
    if matches!(name, "" | "cpu" | "cuda") || name.contains('\0') {
        let rule = "a backend needs a name other than \"cpu\" and \"cuda\", without a NUL";
        return Err(Error::value("name", format_args!("{name:?}"), rule));
    }
    let answers = Answers::default();
    replace(name, Some(Arc::new(Registration { name: intern(name), factories, answers, rank })));
    Ok(())
}

/// Removes a backend with its kernels and refusals, and says whether there was one of that name.
///
/// The backend is dropped once no thread is in its [`build`](Backend::build).
pub fn unregister_backend(name: &str) -> bool {
    replace(name, None).is_some()
}

/// The names of the backends, in the order in which they are asked.
pub fn backends() -> Vec<&'static str> {
    BACKENDS.with(|backends| backends.iter().map(|backend| backend.name).collect())
}

/// Makes every call choose its kernel anew. Call it when a backend's presence has changed.
pub fn reconsider() {
    Generation::advance();
}

/// Returns the old backend, so that its destructor does not run under the lock.
fn replace(name: &str, new: Option<Arc<Registration>>) -> Option<Arc<Registration>> {
    BACKENDS.with(|backends| {
        let old = backends.iter().position(|old| old.name == name).map(|at| backends.remove(at));
        if let Some(new) = new {
            backends.insert(backends.partition_point(|other| other.rank < new.rank), new);
        }
        reconsider();
        old
    })
}

/// The backends as they are now.
pub(super) fn snapshot() -> Vec<Arc<Registration>> {
    BACKENDS.with(|backends| backends.clone())
}

impl Registration {
    /// Whether it has been neither removed nor replaced.
    pub fn is_current(&self) -> bool {
        BACKENDS.with(|backends| backends.iter().any(|other| std::ptr::eq(&**other, self)))
    }
}

/// Sends this thread's calls to one backend, until the result is dropped. `"builtin"` names the
/// built-in kernels.
///
/// This needs no [`set_jit_enabled`](crate::set_jit_enabled). A call that the backend does not serve
/// fails with [`Error::Unavailable`] and the reason, so a test or a benchmark cannot fall back
/// unnoticed.
///
/// # Errors
/// No backend has that name.
pub fn use_backend(name: &str) -> Result<Selection> {
    let names = [backends(), vec![BUILT_IN]].concat();
    if !names.contains(&name) {
        let names = names.join(", ");
        return Err(Error::Unavailable(format!("name is {name:?}: it must be one of {names}")));
    }
    Ok(Selection { outer: select(Some(name)), thread: PhantomData })
}

/// The effect of [`use_backend`]. Dropping it restores the selection before it.
#[must_use = "the selection ends when this is dropped"]
pub struct Selection {
    outer: Option<&'static str>,
    /// It belongs to the thread that made it.
    thread: PhantomData<*const ()>,
}

impl Selection {
    /// Leaves the selection in force, for languages without destructors. Returns the one before.
    #[doc(hidden)]
    pub fn keep(self) -> Option<&'static str> {
        mem::ManuallyDrop::new(self).outer
    }
}

impl Drop for Selection {
    fn drop(&mut self) {
        select(self.outer);
    }
}

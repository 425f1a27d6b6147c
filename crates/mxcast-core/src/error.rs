//! What can go wrong, in words that name the argument, its value and the rule.

use std::fmt::Display;

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. A call that is refused for its arguments has written nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument has the wrong element type.
    #[error("{0}")]
    Type(String),
    /// An argument has a wrong value, shape or device, or two options exclude each other.
    #[error("{0}")]
    Value(String),
    /// Something that the call needs, such as the CUDA driver or NVRTC, is not installed.
    #[error("{0}")]
    Unavailable(String),
    /// The CUDA driver or compiler reported a failure.
    #[error("{0}")]
    Cuda(String),
    /// The user interrupted a registered backend while it was building a kernel.
    #[error("interrupted while a backend was building a kernel")]
    Interrupted,
}

/// The result of validation.
pub type Checked<T = ()> = Result<T, Refusal>;

/// Why a request was refused, in parts, so that each front end can use its own names for arguments.
///
/// The core's names are Python's. A part is either one name, or text in which each name stands
/// between backticks.
#[derive(Debug, thiserror::Error)]
#[error("{}", self.spell(|_| None))]
pub struct Refusal(Box<Parts>);

#[derive(Debug)]
struct Parts {
    fault: Fault,
    argument: String,
    /// What the argument is or, in a conflict, the other argument.
    value: String,
    rule: String,
}

/// What is wrong with an argument.
#[derive(Clone, Copy, Debug)]
enum Fault {
    Dtype,
    Shape,
    Value,
    Conflict,
}

impl Fault {
    fn error(self, argument: impl Display, value: impl Display, rule: impl Display) -> Error {
        match self {
            Self::Dtype => Error::Type(format!("{argument} has dtype {value}: {rule}")),
            Self::Shape => Error::Value(format!("{argument} has shape {value}: {rule}")),
            Self::Value => Error::Value(format!("{argument} is {value}: {rule}")),
            Self::Conflict => {
                Error::Value(format!("{argument} cannot be combined with {value}: {rule}"))
            }
        }
    }

    fn refusal(self, argument: impl Display, value: impl Display, rule: impl Display) -> Refusal {
        let (argument, value, rule) = (argument.to_string(), value.to_string(), rule.to_string());
        Refusal(Box::new(Parts { fault: self, argument, value, rule }))
    }
}

/// Gives `$type` a constructor for each [`Fault`]. Those of [`Error`] are for code that already
/// knows the caller's names.
macro_rules! constructors {
    ($type:ty, $make:ident) => {
        #[doc(hidden)]
        impl $type {
            /// "`argument` has dtype `found`: `rule`".
            #[cold]
            pub fn dtype(argument: impl Display, found: impl Display, rule: impl Display) -> Self {
                Fault::Dtype.$make(argument, found, rule)
            }

            /// "`argument` has shape `found`: `rule`".
            #[cold]
            pub fn shape(argument: impl Display, found: &[usize], rule: impl Display) -> Self {
                Fault::Shape.$make(argument, format_args!("{found:?}"), rule)
            }

            /// "`argument` is `found`: `rule`".
            #[cold]
            pub fn value(argument: impl Display, found: impl Display, rule: impl Display) -> Self {
                Fault::Value.$make(argument, found, rule)
            }

            /// "`first` cannot be combined with `second`: `reason`".
            #[cold]
            pub fn conflict(
                first: impl Display,
                second: impl Display,
                reason: impl Display,
            ) -> Self {
                Fault::Conflict.$make(first, second, reason)
            }
        }
    };
}

constructors!(Error, error);
constructors!(Refusal, refusal);

impl Refusal {
    /// The error in a front end's words. `rename` gives its name for an argument, if that differs.
    #[cold]
    pub fn spell(&self, rename: impl Fn(&str) -> Option<String>) -> Error {
        let Parts { fault, argument, value, rule } = &*self.0;
        let spell = |part: &str| {
            let pieces = part.split('`').zip([false, true].into_iter().cycle());
            let pieces = pieces.map(|(piece, is_name)| {
                is_name.then(|| rename(piece)).flatten().unwrap_or_else(|| piece.into())
            });
            rename(part).unwrap_or_else(|| pieces.collect())
        };
        fault.error(spell(argument), spell(value), spell(rule))
    }
}

impl From<Refusal> for Error {
    #[cold]
    fn from(refusal: Refusal) -> Self {
        refusal.spell(|_| None)
    }
}

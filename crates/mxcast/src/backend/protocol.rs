//! Protocol 2, which names its options and arguments and so can express every operation.

use std::fmt::{self, Display};

use mxcast_core::dl::DLTensor;
use mxcast_core::offer::{Description, Setting};
use mxcast_core::{DType, Device, Float, Format, Stream};

use crate::cache::Site;

/// What a kernel must do. Decline if there is an option or an argument that you do not know.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OperationConfig {
    /// The name of the Python function: `"quantize"`, `"dequantize"`, ...
    pub operation: &'static str,
    /// The block-scaled format, if the operation has one.
    pub format: Option<Format>,
    /// The type of the unquantized values, if the operation has any.
    pub dtype: Option<DType>,
    /// The options that differ from their defaults.
    pub options: Vec<(&'static str, Setting)>,
    /// The names of the kernel's arguments, in order. The last is `"stream"`.
    pub arguments: Vec<&'static str>,
    /// Where the kernel runs.
    pub device: Device,
    /// The SM architecture, such as 90; 0 for the CPU.
    pub arch: u32,
    /// The identity of all this but the device. Its low half is the call's [`Key`](crate::Key).
    pub key: u64,
}

impl OperationConfig {
    pub(super) fn new(description: &Description, site: Site, arch: u32) -> Self {
        Self {
            operation: description.operation,
            format: description.format,
            dtype: description.dtype.map(Float::dtype),
            options: description.options.to_vec(),
            arguments: description
                .arguments
                .iter()
                .map(|&(name, _)| name)
                .chain(["stream"])
                .collect(),
            device: site.device,
            arch,
            key: u64::from(description.form) << u32::BITS | u64::from(site.key.get()),
        }
    }

    /// The value of an option, unless it has its default.
    pub fn option(&self, name: &str) -> Option<Setting> {
        self.options.iter().find(|(each, _)| *each == name).map(|&(_, setting)| setting)
    }

    /// The place of an argument among the kernel's, if it is passed.
    pub fn position(&self, argument: &str) -> Option<usize> {
        self.arguments.iter().position(|&each| each == argument)
    }
}

/// For example, `quantize (mxfp8, bfloat16, activation=swiglu) on cuda:0 (sm_90)`.
impl Display for OperationConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let types = [self.format.map(Format::name), self.dtype.map(DType::name)];
        let options = self.options.iter().map(|(name, setting)| format!("{name}={setting}"));
        let parts: Vec<_> = types.into_iter().flatten().map(String::from).chain(options).collect();
        write!(f, "{} ({})", self.operation, parts.join(", "))?;
        write_place(f, self.device, self.arch)
    }
}

pub(super) fn write_place(f: &mut fmt::Formatter<'_>, device: Device, arch: u32) -> fmt::Result {
    match device {
        Device::Cpu => write!(f, " on {device}"),
        _ => write!(f, " on {device} (sm_{arch})"),
    }
}

/// One argument of an [`OperationKernel`]. Its name says which kind it is.
#[derive(Clone, Copy)]
pub enum Argument<'a> {
    /// A row-major tensor with explicit strides and no byte offset. Its memory is valid during the
    /// call and, on a GPU, for the work that the call queues.
    Tensor(&'a DLTensor),
    /// A count, a mask or a seed.
    Integer(i64),
    /// A constant.
    Number(f32),
    /// Where a GPU's work is queued.
    Stream(Stream),
}

impl<'a> Argument<'a> {
    /// The tensor, if it is one.
    #[inline]
    pub fn tensor(&self) -> Option<&'a DLTensor> {
        if let Self::Tensor(tensor) = *self { Some(tensor) } else { None }
    }
}

/// What a kernel did with a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It did the work, or queued it.
    Ran,
    /// It wrote nothing, and leaves this one call to the built-in kernel.
    Declined,
}

/// A source of kernels for any operation. A function with the signature of [`build`](Self::build)
/// is one.
pub trait OperationBackend: Send + Sync + 'static {
    /// Builds the kernel for `config`, or declines with `None`.
    ///
    /// It is called once per configuration and device, on the calling thread, with that device
    /// current and no lock held. Meanwhile other threads use the built-in kernel, as do any calls
    /// that it makes itself. A panic counts as a failure.
    fn build(&self, config: &OperationConfig) -> Result<Option<Box<dyn OperationKernel>>, Failure>;

    /// Whether each new kernel is compared with the built-in one before its first use.
    fn verify(&self) -> bool {
        true
    }

    /// Whether the backend can be asked, for those that stand for a factory kept elsewhere.
    #[doc(hidden)]
    fn presence(&self) -> Presence {
        Presence::Present { edition: 0 }
    }
}

impl<F> OperationBackend for F
where
    F: Fn(&OperationConfig) -> Result<Option<Box<dyn OperationKernel>>, Failure>,
    F: Send + Sync + 'static,
{
    fn build(&self, config: &OperationConfig) -> Result<Option<Box<dyn OperationKernel>>, Failure> {
        self(config)
    }
}

/// The work of one [`OperationConfig`]. A function with the signature of [`launch`](Self::launch)
/// is one.
///
/// A kernel that was accepted is never dropped, because a CUDA graph may hold its code.
pub trait OperationKernel: Send + Sync + 'static {
    /// Does the work or, on a GPU, queues it on the stream. Several threads may call it at once.
    ///
    /// After an error or a panic this kernel is retired, and the built-in one redoes the call. A
    /// call that updates a tensor in place cannot be redone, and fails.
    fn launch(&self, arguments: &[Argument]) -> Result<Outcome, Failure>;
}

impl<F: Fn(&[Argument]) -> Result<Outcome, Failure> + Send + Sync + 'static> OperationKernel for F {
    fn launch(&self, arguments: &[Argument]) -> Result<Outcome, Failure> {
        self(arguments)
    }
}

/// Why a backend could not build a kernel, or a kernel could not run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Failure {
    /// A fault, with its message. It is remembered, and the call falls back.
    Error(String),
    /// The user asked to stop. It is not remembered, and the call returns
    /// [`Error::Interrupted`](crate::Error::Interrupted).
    Interrupted,
}

impl Failure {
    /// A fault with this message.
    pub fn new(message: impl Display) -> Self {
        Self::Error(message.to_string())
    }

    /// Puts `context` before the message of a fault.
    pub(super) fn after(self, context: impl Display) -> Self {
        match self {
            Self::Error(error) => Self::new(format_args!("{context}{error}")),
            Self::Interrupted => self,
        }
    }
}

impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::new(error)
    }
}

/// Whether a backend can be asked for a configuration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// It can.
    Present {
        /// Changes when the factory is replaced, so that its answers are not used again.
        edition: usize,
    },
    /// Not yet, and it will appear without notice. Calls that no kernel serves keep looking.
    Awaited(&'static str),
    /// It cannot, for this reason.
    Gone(&'static str),
    /// The configuration is none of its business.
    Unconcerned,
}

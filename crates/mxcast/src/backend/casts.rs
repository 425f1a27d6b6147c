//! Protocol 1: TransformerEngine's ten arguments, which express the common casts. The dispatcher
//! speaks only protocol 2, and this translates.

use std::{fmt, ptr};

use mxcast_core::dl::DLTensor;
use mxcast_core::offer::Setting;
use mxcast_core::{Activation, DType, Device, Format, Stream};

use super::protocol::{
    Argument, Failure, OperationConfig, OperationKernel, Outcome, Presence, write_place,
};
use crate::key::Key;

/// A source of kernels for casts. A function with the signature of [`build`](Self::build) is one.
pub trait Backend: Send + Sync + 'static {
    /// Builds the kernel for `config`, which must serve every shape, or declines with `None`.
    ///
    /// It is called once per configuration and device, on the thread that casts, with that device
    /// current and no lock held. Meanwhile other threads use the built-in kernel, as do any casts
    /// that it makes itself. A panic counts as a failure.
    fn build(&self, config: &Config) -> Result<Option<Box<dyn Kernel>>, Failure>;

    /// Whether each new kernel is compared with the built-in one before its first use.
    fn verify(&self) -> bool {
        true
    }

    /// Whether the backend can be asked, for those that stand for a factory kept elsewhere.
    #[doc(hidden)]
    fn presence(&self, _config: &Config) -> Presence {
        Presence::Present { edition: 0 }
    }
}

impl<F> Backend for F
where
    F: Fn(&Config) -> Result<Option<Box<dyn Kernel>>, Failure> + Send + Sync + 'static,
{
    fn build(&self, config: &Config) -> Result<Option<Box<dyn Kernel>>, Failure> {
        self(config)
    }
}

/// The cast of one [`Config`]. A function with the signature of [`launch`](Self::launch) is one.
///
/// A kernel that was accepted is never dropped, because a CUDA graph may hold its code.
pub trait Kernel: Send + Sync + 'static {
    /// Runs the cast or, on a GPU, queues it on the stream. Several threads may call it at once.
    ///
    /// After an error or a panic, the built-in kernel redoes the call and this one is retired.
    fn launch(&self, arguments: &Arguments) -> Result<(), Failure>;
}

impl<F: Fn(&Arguments) -> Result<(), Failure> + Send + Sync + 'static> Kernel for F {
    fn launch(&self, arguments: &Arguments) -> Result<(), Failure> {
        self(arguments)
    }
}

/// What a kernel must do. A cast that these fields cannot express is never offered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// `Mxfp8`, `Mxfp8E5m2` or `Nvfp4`, with the default scales.
    pub format: Format,
    /// The type of the input: `F32`, `F16` or `BF16`.
    pub dtype: DType,
    /// Whether the rowwise copy is written.
    pub rowwise: bool,
    /// Whether the columnwise copy is written.
    pub columnwise: bool,
    /// Whether scales are swizzled.
    pub swizzle: bool,
    /// Whether [`Arguments::amax`] is passed. For NVFP4 it always is.
    pub amax: bool,
    /// Whether partial column sums are written.
    pub dbias: bool,
    /// The fused activation: `Relu`, `Srelu`, `Silu`, `Qgelu` or `Gelu`.
    pub activation: Option<Activation>,
    /// Whether the input is a gradient, to be multiplied by the activation's derivative.
    pub backward: bool,
    /// Where the kernel runs.
    pub device: Device,
    /// The SM architecture, such as 90; 0 for the CPU.
    pub arch: u32,
    /// The identity of all this but the device.
    pub key: Key,
}

impl Config {
    /// The same cast as `general`, whose low key is `key`, or why this protocol cannot express it.
    pub(super) fn new(general: &OperationConfig, key: Key) -> Result<Self, String> {
        let ("quantize", Some(format), Some(dtype)) =
            (general.operation, general.format, general.dtype)
        else {
            let operation = general.operation;
            return Err(format!("{operation} is not offered in protocol 1, which has only casts"));
        };
        if !matches!(format, Format::Mxfp8 | Format::Mxfp8E5m2 | Format::Nvfp4) {
            return Err("only mxfp8, mxfp8_e5m2 and nvfp4 are offered in protocol 1".into());
        }
        // Whatever is not listed here is excluded, so a new option cannot reach a backend unnoticed.
        let options = general.options.iter().filter_map(|&(name, setting)| match (name, setting) {
            ("rowwise" | "columnwise" | "swizzle" | "track_amax" | "dbias" | "backward", _) => None,
            ("activation", Setting::Name("relu" | "srelu" | "silu" | "qgelu" | "gelu")) => None,
            ("rng", _) => Some("stochastic rounding".to_owned()),
            _ => Some(format!("{name}={setting}")),
        });
        let arguments = general.arguments.iter().filter_map(|&name| match name {
            "x" | "grad" | "noop" | "stream" => None,
            _ if OUTPUTS.contains(&name) => None,
            "columnwise_amax" | "columnwise_amax_value" => Some("more than one amax".to_owned()),
            "amax_value" => Some("an amax that is in no tensor".to_owned()),
            _ => Some(name.to_owned()),
        });
        if let Some(excluded) = options.chain(arguments).next() {
            return Err(format!("{excluded} is not offered in protocol 1"));
        }
        let has = |argument| general.position(argument).is_some();
        Ok(Self {
            format,
            dtype,
            rowwise: has("data"),
            columnwise: has("columnwise_data"),
            swizzle: general.option("swizzle").is_some(),
            amax: has("amax"),
            dbias: has("workspace"),
            activation: general.option("activation").and_then(|name| name.to_string().parse().ok()),
            backward: has("grad"),
            device: general.device,
            arch: general.arch,
            key,
        })
    }
}

/// For example, `bfloat16 to mxfp8 (rowwise, swizzle, gelu) on cuda:0 (sm_90)`.
impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let options = [
            self.rowwise.then_some("rowwise"),
            self.columnwise.then_some("columnwise"),
            self.swizzle.then_some("swizzle"),
            self.amax.then_some("amax"),
            self.activation.map(Activation::name),
            self.backward.then_some("backward"),
            self.dbias.then_some("dbias"),
        ];
        let options = options.into_iter().flatten().collect::<Vec<_>>().join(", ");
        write!(f, "{} to {} ({options})", self.dtype, self.format)?;
        write_place(f, self.device, self.arch)
    }
}

/// The arguments of a [`Kernel`], in the order of TransformerEngine's protocol.
///
/// The values are `[M, N]`: not empty, at most 2^31 - 1 of them, and N a multiple of 16. Tensors are
/// row-major with explicit strides and no byte offset. Values and data are aligned to 16 bytes, and
/// the rest to 4. The memory is valid during the call and, on a GPU, for the work that it queues.
#[non_exhaustive]
pub struct Arguments<'a> {
    /// The input, or the gradient in a backward pass.
    pub input: &'a DLTensor,
    /// The rowwise elements: FP8 `[M, N]`, or pairs of FP4 `[M, N / 2]`.
    pub data: Option<&'a DLTensor>,
    /// The rowwise scales. Their padding is zero already, and must stay so.
    pub scale: Option<&'a DLTensor>,
    /// The columnwise elements: FP8 `[M, N]`, or pairs of FP4 `[N, M / 2]`.
    pub columnwise_data: Option<&'a DLTensor>,
    /// The columnwise scales.
    pub columnwise_scale: Option<&'a DLTensor>,
    /// One `f32`. MXFP8 raises it to the largest magnitude; NVFP4 reads it, for both directions.
    pub amax: Option<&'a DLTensor>,
    /// Null, or an `f32` on the device. If that is 1, the kernel must write nothing.
    pub noop: *const f32,
    /// The input of the activation, in a backward pass.
    pub activation_input: Option<&'a DLTensor>,
    /// Receives the `f32` column sums of each 128 rows, or of each 64 in a backward pass.
    pub workspace: Option<&'a DLTensor>,
    /// Where a GPU's work is queued.
    pub stream: Stream,
}

/// The tensors that both protocols know under one name.
const OUTPUTS: [&str; 6] =
    ["data", "scale", "columnwise_data", "columnwise_scale", "amax", "workspace"];

/// A [`Kernel`] as one of protocol 2. It serves calls with a noop flag, and calls without.
pub(super) struct Translated {
    kernel: Box<dyn Kernel>,
    /// The places of the arguments in protocol 2.
    outputs: [Option<usize>; 6],
    activation_input: Option<usize>,
    /// Where the flag is, or else the stream.
    noop: usize,
}

impl Translated {
    pub fn new(kernel: Box<dyn Kernel>, general: &OperationConfig) -> Self {
        Self {
            kernel,
            outputs: OUTPUTS.map(|name| general.position(name)),
            activation_input: general.position("grad").and(general.position("x")),
            noop: general.position("noop").unwrap_or(general.arguments.len() - 1),
        }
    }
}

impl OperationKernel for Translated {
    fn launch(&self, arguments: &[Argument]) -> Result<Outcome, Failure> {
        let &[Argument::Tensor(input), .., Argument::Stream(stream)] = arguments else {
            unreachable!("a cast's arguments begin with its input, and end with the stream");
        };
        let tensor = |place: Option<usize>| arguments[place?].tensor();
        let [data, scale, columnwise_data, columnwise_scale, amax, workspace] =
            self.outputs.map(tensor);
        self.kernel.launch(&Arguments {
            input,
            data,
            scale,
            columnwise_data,
            columnwise_scale,
            amax,
            noop: tensor(Some(self.noop)).map_or(ptr::null(), |flag| flag.data.cast_const().cast()),
            activation_input: tensor(self.activation_input),
            workspace,
            stream,
        })?;
        Ok(Outcome::Ran)
    }
}

//! Kernels written in C behind the dispatcher, the switch that enables them, and what ran.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;

use mxcast::backend::{
    self, Argument, Arguments, Backend, Config, DLTensor, Failure, Kernel, OperationBackend,
    OperationConfig, OperationKernel, Outcome,
};
use mxcast::{Device, Error};
use mxcast_core::offer::Description;

use crate::pointers::{Text, c_string, required};

/// `mxcast_kernel_config`.
#[repr(C)]
struct KernelConfig {
    format: *const c_char,
    dtype: *const c_char,
    activation: *const c_char,
    rowwise: c_int,
    columnwise: c_int,
    swizzle: c_int,
    amax: c_int,
    dbias: c_int,
    backward: c_int,
    device: c_int,
    arch: u32,
    key: u32,
}

/// `mxcast_kernel_arguments`.
#[repr(C)]
struct KernelArguments<'a> {
    input: &'a DLTensor,
    data: Option<&'a DLTensor>,
    scale: Option<&'a DLTensor>,
    columnwise_data: Option<&'a DLTensor>,
    columnwise_scale: Option<&'a DLTensor>,
    amax: Option<&'a DLTensor>,
    noop: *const f32,
    activation_input: Option<&'a DLTensor>,
    workspace: Option<&'a DLTensor>,
    stream: *mut c_void,
}

/// `mxcast_operation_config`.
#[repr(C)]
struct COperationConfig {
    operation: *const c_char,
    format: *const c_char,
    dtype: *const c_char,
    /// Each a name and a value.
    options: *const [*const c_char; 2],
    option_count: usize,
    arguments: *const *const c_char,
    argument_count: usize,
    device: c_int,
    arch: u32,
    key: u64,
}

/// `mxcast_argument`.
#[derive(Clone, Copy)]
#[repr(C)]
union CArgument {
    tensor: *const DLTensor,
    integer: i64,
    number: f32,
    stream: *mut c_void,
}

/// The pointer that a callback is handed back.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct State(*mut c_void);

// SAFETY: the header says that callbacks are called from any thread, and from several at once.
unsafe impl Send for State {}
// SAFETY: as for `Send`.
unsafe impl Sync for State {}

/// What a callback returns: null, or the message of its failure.
#[repr(transparent)]
struct Message(*const c_char);

impl Message {
    fn into_result(self) -> Result<(), Failure> {
        if self.0.is_null() {
            return Ok(());
        }
        // SAFETY: the header asks for a string that outlives the callback.
        Err(Failure::new(unsafe { CStr::from_ptr(self.0) }.to_string_lossy()))
    }
}

type Launch = unsafe extern "C" fn(State, &KernelArguments) -> Message;
type Factory = unsafe extern "C" fn(State, &KernelConfig, &mut KernelSlot<Launch>) -> Message;
type OperationLaunch = unsafe extern "C" fn(State, *const CArgument, &mut c_int) -> Message;
type OperationFactory =
    unsafe extern "C" fn(State, &COperationConfig, &mut KernelSlot<OperationLaunch>) -> Message;
type Release = unsafe extern "C" fn(State);

/// `mxcast_kernel` or `mxcast_operation_kernel`.
#[repr(C)]
struct KernelSlot<L> {
    launch: Option<L>,
    state: State,
}

impl<L> KernelSlot<L> {
    /// The kernel that a factory puts in an empty slot.
    fn fill(
        factory: impl FnOnce(&mut Self) -> Message,
    ) -> Result<Option<Box<CKernel<L>>>, Failure> {
        let mut slot = Self { launch: None, state: State(ptr::null_mut()) };
        factory(&mut slot).into_result()?;
        Ok(slot.launch.map(|launch| Box::new(CKernel(launch, slot.state))))
    }
}

struct CKernel<L>(L, State);

impl OperationKernel for CKernel<OperationLaunch> {
    fn launch(&self, arguments: &[Argument]) -> Result<Outcome, Failure> {
        let mut packed = [CArgument { integer: 0 }; Description::ROOM + 1];
        for (packed, argument) in packed.iter_mut().zip(arguments) {
            *packed = match *argument {
                Argument::Tensor(tensor) => CArgument { tensor },
                Argument::Integer(integer) => CArgument { integer },
                Argument::Number(number) => CArgument { number },
                Argument::Stream(stream) => CArgument { stream: stream.as_raw() },
            };
        }
        let mut declined = 0;
        // SAFETY: the factory vouched for the function and its state, for the life of the process.
        unsafe { self.0(self.1, packed.as_ptr(), &mut declined) }.into_result()?;
        Ok(if declined == 0 { Outcome::Ran } else { Outcome::Declined })
    }
}

impl Kernel for CKernel<Launch> {
    fn launch(&self, arguments: &Arguments) -> Result<(), Failure> {
        let arguments = KernelArguments {
            input: arguments.input,
            data: arguments.data,
            scale: arguments.scale,
            columnwise_data: arguments.columnwise_data,
            columnwise_scale: arguments.columnwise_scale,
            amax: arguments.amax,
            noop: arguments.noop,
            activation_input: arguments.activation_input,
            workspace: arguments.workspace,
            stream: arguments.stream.as_raw(),
        };
        // SAFETY: the factory vouched for the function and its state, for the life of the process.
        unsafe { self.0(self.1, &arguments) }.into_result()
    }
}

/// A factory's state, which is released when it is dropped.
struct Owned(State, Option<Release>);

impl Drop for Owned {
    fn drop(&mut self) {
        if let Some(release) = self.1 {
            // SAFETY: the caller gave this function for this state, which nothing uses any more.
            unsafe { release(self.0) };
        }
    }
}

struct CBackend<F> {
    factory: F,
    state: Owned,
    verify: bool,
}

/// A CUDA ordinal, or -1 for the CPU.
fn ordinal(device: Device) -> c_int {
    if let Device::Cuda(ordinal) = device { ordinal.cast_signed() } else { -1 }
}

/// Keeps C strings alive.
#[derive(Default)]
struct Texts(Vec<CString>);

impl Texts {
    fn add(&mut self, text: impl ToString) -> *const c_char {
        self.0.push(c_string(&text.to_string()));
        self.0[self.0.len() - 1].as_ptr()
    }

    fn optional(&mut self, text: Option<impl ToString>) -> *const c_char {
        text.map_or(ptr::null(), |text| self.add(text))
    }
}

impl OperationBackend for CBackend<OperationFactory> {
    fn build(&self, config: &OperationConfig) -> Result<Option<Box<dyn OperationKernel>>, Failure> {
        let texts = &mut Texts::default();
        let options: Vec<_> = config
            .options
            .iter()
            .map(|(name, value)| [texts.add(name), texts.add(value)])
            .collect();
        let arguments: Vec<_> = config.arguments.iter().map(|name| texts.add(name)).collect();
        let config = COperationConfig {
            operation: texts.add(config.operation),
            format: texts.optional(config.format),
            dtype: texts.optional(config.dtype),
            options: options.as_ptr(),
            option_count: options.len(),
            arguments: arguments.as_ptr(),
            argument_count: arguments.len(),
            device: ordinal(config.device),
            arch: config.arch,
            key: config.key,
        };
        // SAFETY: the caller vouched for the function, and its state has not been released.
        let kernel =
            KernelSlot::fill(|slot| unsafe { (self.factory)(self.state.0, &config, slot) });
        Ok(kernel?.map(|kernel| kernel as _))
    }

    fn verify(&self) -> bool {
        self.verify
    }
}

impl Backend for CBackend<Factory> {
    fn build(&self, config: &Config) -> Result<Option<Box<dyn Kernel>>, Failure> {
        let texts = &mut Texts::default();
        let config = KernelConfig {
            format: texts.add(config.format),
            dtype: texts.add(config.dtype),
            activation: texts.optional(config.activation),
            rowwise: config.rowwise.into(),
            columnwise: config.columnwise.into(),
            swizzle: config.swizzle.into(),
            amax: config.amax.into(),
            dbias: config.dbias.into(),
            backward: config.backward.into(),
            device: ordinal(config.device),
            arch: config.arch,
            key: config.key.get(),
        };
        // SAFETY: the caller vouched for the function, and its state has not been released.
        let kernel =
            KernelSlot::fill(|slot| unsafe { (self.factory)(self.state.0, &config, slot) });
        Ok(kernel?.map(|kernel| kernel as _))
    }

    fn verify(&self) -> bool {
        self.verify
    }
}

/// `mxcast_dispatch`.
#[repr(C)]
struct Dispatch {
    backend: *const c_char,
    reason: *const c_char,
    key: u32,
}

/// Adds the backend that C and C++ need not register.
fn install() {
    #[cfg(feature = "tvm-ffi")]
    mxcast_tvm::install();
}

c_functions! {
    fn mxcast_register_backend(
        name: Text,
        factory: Option<Factory>,
        state: State,
        release: Option<Release>,
        verify: c_int,
    ) {
        let state = Owned(state, release);
        let backend = CBackend { factory: required("factory", factory)?, state, verify: verify != 0 };
        mxcast::register_backend(name.get("name")?, backend)
    }

    fn mxcast_register_operation_backend(
        name: Text,
        factory: Option<OperationFactory>,
        state: State,
        release: Option<Release>,
        verify: c_int,
    ) {
        let state = Owned(state, release);
        let backend = CBackend { factory: required("factory", factory)?, state, verify: verify != 0 };
        mxcast::register_operation_backend(name.get("name")?, backend)
    }

    fn mxcast_backend_name(index: usize) -> *const c_char {
        thread_local! {
            static NAME: RefCell<CString> = RefCell::default();
        }
        install();
        let Some(name) = mxcast::backends().get(index).copied() else { return Ok(ptr::null()) };
        NAME.set(c_string(name));
        Ok(NAME.with_borrow(|name| name.as_ptr()))
    }

    fn mxcast_use_backend(name: Text) {
        install();
        match name.optional("name")? {
            Some(name) => mxcast::use_backend(name)?.keep(),
            None => backend::select(None),
        };
        Ok(())
    }

    fn mxcast_unregister_backend(name: Text) {
        let name = name.get("name")?;
        let unknown = || Error::value("name", format_args!("{name:?}"), "no backend has it");
        mxcast::unregister_backend(name).then_some(()).ok_or_else(unknown)
    }

    fn mxcast_last_dispatch() -> Dispatch {
        thread_local! {
            static TEXTS: RefCell<[CString; 2]> = RefCell::default();
        }
        let Some(last) = mxcast::last_dispatch() else {
            return Ok(Dispatch { backend: ptr::null(), reason: ptr::null(), key: 0 });
        };
        TEXTS.with_borrow_mut(|texts| {
            *texts = [last.backend, last.reason].map(c_string);
            Ok(Dispatch { backend: texts[0].as_ptr(), reason: texts[1].as_ptr(), key: last.key.get() })
        })
    }
}

#[unsafe(no_mangle)]
extern "C" fn mxcast_jit_enabled() -> c_int {
    mxcast::jit_enabled().into()
}

#[unsafe(no_mangle)]
extern "C" fn mxcast_set_jit_enabled(enabled: c_int) {
    mxcast::set_jit_enabled(enabled != 0);
}

#[unsafe(no_mangle)]
extern "C" fn nvte_set_cutedsl_backend(enabled: c_int) {
    mxcast::set_jit_enabled(enabled != 0);
}

#[unsafe(no_mangle)]
extern "C" fn nvte_set_cutedsl_quant_backend(enabled: c_int) {
    mxcast::set_jit_enabled(enabled != 0);
}

#[unsafe(no_mangle)]
extern "C" fn nvte_is_cutedsl_backend_built() -> c_int {
    cfg!(feature = "tvm-ffi").into()
}

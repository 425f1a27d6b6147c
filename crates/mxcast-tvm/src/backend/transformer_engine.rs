//! TransformerEngine's protocol: a factory under a global name, which registers the kernel under
//! the name that it is given and answers with a bool.

use std::ptr;

use mxcast::backend::{Backend, Config, Failure, Kernel, Locked, Presence};
use mxcast::{DType, Device};
use tvm_ffi::object::ObjectRefCore;
use tvm_ffi::{Any, AnyView, Function, ObjectArc, String};
use tvm_ffi_sys::{TVMFFIByteArray, TVMFFIFunctionGetGlobal};

use super::gate::{self, Gated};

const FACTORY: &str = "get_mxfp8_quantization_function";

/// Whatever is registered as [`FACTORY`] at the time.
#[derive(Default)]
pub(super) struct GlobalFactory {
    /// Every factory seen so far. They are kept, so that no two have the same address.
    editions: Locked<Vec<Function>>,
}

impl GlobalFactory {
    /// The factory, and how many came before it.
    fn current(&self) -> Option<(Function, usize)> {
        let factory = global(FACTORY)?;
        // SAFETY: the pointer is only compared.
        let address = |function: &Function| unsafe { ObjectArc::as_raw(Function::data(function)) };
        let edition = self.editions.with(|editions| {
            let known = editions.iter().position(|known| address(known) == address(&factory));
            known.unwrap_or_else(|| {
                editions.push(factory.clone());
                editions.len() - 1
            })
        });
        Some((factory, edition))
    }
}

impl Backend for GlobalFactory {
    fn presence(&self, config: &Config) -> Presence {
        if config.device == Device::Cpu || token(config.format.element_dtype()).is_none() {
            return Presence::Unconcerned;
        }
        gate::presence(|| match self.current() {
            Some((_, edition)) => Presence::Present { edition },
            None => Presence::Awaited("its factory is not registered"),
        })
    }

    fn build(&self, config: &Config) -> Result<Option<Box<dyn Kernel>>, Failure> {
        let Some((factory, edition)) = self.current() else { return Ok(None) };
        // A factory does not compile again for a name that exists.
        let name = format!("mxcast_{}_sm{}_{}_{edition}", config.format, config.arch, config.key);
        let activation = match config.activation {
            None => "none".to_owned(),
            Some(activation) if config.backward => format!("d{activation}"),
            Some(activation) => activation.to_string(),
        };
        let use_2d_quantization = false;
        let arguments: [Any; _] = [
            String::from(&name).into(),
            token(config.dtype).map(String::from).into(),
            token(config.format.element_dtype()).map(String::from).into(),
            config.rowwise.into(),
            config.columnwise.into(),
            config.swizzle.into(),
            config.amax.into(),
            config.dbias.into(),
            config.backward.into(),
            (config.activation.is_some() && !config.backward).into(),
            use_2d_quantization.into(),
            String::from(activation).into(),
        ];
        Gated::new(factory).call(&arguments.each_ref().map(AnyView::from), |answer| {
            if !bool::try_from(answer).map_err(|_| Failure::new("its answer is not a bool"))? {
                return Ok(None);
            }
            let missing =
                || Failure::new(format_args!("it answered true, but {name} is not registered"));
            Ok(Some(Box::new(Gated::new(global(&name).ok_or_else(missing)?)) as _))
        })
    }
}

/// TransformerEngine 2.21's name for a type.
fn token(dtype: DType) -> Option<&'static str> {
    match dtype {
        DType::F32 => Some("Float32"),
        DType::F16 => Some("Float16"),
        DType::BF16 => Some("BFloat16"),
        DType::E4M3 => Some("Float8E4M3"),
        DType::E5M2 => Some("Float8E5M2"),
        _ => None,
    }
}

/// A function of the global registry. `Function::get_global` would build an error for a missing one.
fn global(name: &str) -> Option<Function> {
    let (name, mut handle) = (TVMFFIByteArray::new(name.as_ptr(), name.len()), ptr::null_mut());
    // SAFETY: the name outlives the call, which gives null or an owned reference to a function.
    unsafe {
        let found = TVMFFIFunctionGetGlobal(&name, &mut handle) == 0 && !handle.is_null();
        found.then(|| Function::from_data(ObjectArc::from_raw(handle.cast())))
    }
}

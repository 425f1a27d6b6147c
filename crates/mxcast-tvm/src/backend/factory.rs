//! A TVM-FFI function as a backend.

use mxcast::backend::{
    Backend, Config, Failure, Kernel, OperationBackend, OperationConfig, OperationKernel, Presence,
    Setting,
};
use tvm_ffi::{Any, AnyView, Array, Function, String};

use super::gate::{self, Gated};

/// A function from a protocol's number and the fields of its configuration, in their order, to a
/// kernel or `None`.
pub(super) struct Factory {
    pub function: Gated,
    pub verify: bool,
}

impl Factory {
    fn ask<const N: usize>(&self, fields: [Any; N]) -> Result<Option<Box<Gated>>, Failure> {
        self.function.call(&fields.each_ref().map(AnyView::from), |result| {
            let kernel = result.try_as::<Option<Function>>();
            let kernel = kernel.ok_or_else(|| Failure::new("it returned no function"))?;
            Ok(kernel.map(|kernel| Box::new(Gated::new(kernel))))
        })
    }
}

fn text(value: impl ToString) -> Any {
    String::from(value.to_string()).into()
}

fn optional_text(value: Option<impl ToString>) -> Any {
    value.map(text).unwrap_or_default()
}

impl Backend for Factory {
    fn build(&self, config: &Config) -> Result<Option<Box<dyn Kernel>>, Failure> {
        let kernel = self.ask([
            1.into(),
            text(config.format),
            text(config.dtype),
            config.rowwise.into(),
            config.columnwise.into(),
            config.swizzle.into(),
            config.amax.into(),
            config.dbias.into(),
            optional_text(config.activation),
            config.backward.into(),
            text(config.device),
            config.arch.into(),
            config.key.get().into(),
        ]);
        Ok(kernel?.map(|kernel| kernel as _))
    }

    fn verify(&self) -> bool {
        self.verify
    }

    fn presence(&self, _: &Config) -> Presence {
        OperationBackend::presence(self)
    }
}

impl OperationBackend for Factory {
    fn build(&self, config: &OperationConfig) -> Result<Option<Box<dyn OperationKernel>>, Failure> {
        let pair = |&(name, setting): &(&str, Setting)| {
            let value = match setting {
                Setting::Flag(flag) => flag.into(),
                Setting::Integer(integer) => integer.into(),
                name => text(name),
            };
            Array::new(vec![text(name), value]).into()
        };
        let kernel = self.ask([
            2.into(),
            text(config.operation),
            optional_text(config.format),
            optional_text(config.dtype),
            Array::<Any>::new(config.options.iter().map(pair).collect()).into(),
            Array::new(config.arguments.iter().map(text).collect()).into(),
            text(config.device),
            config.arch.into(),
            config.key.into(),
        ]);
        Ok(kernel?.map(|kernel| kernel as _))
    }

    fn verify(&self) -> bool {
        self.verify
    }

    fn presence(&self) -> Presence {
        gate::presence(|| Presence::Present { edition: 0 })
    }
}

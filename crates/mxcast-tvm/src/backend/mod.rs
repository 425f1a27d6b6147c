//! TVM-FFI functions as backends, and the dispatcher's controls as Python calls them.

mod factory;
mod gate;
mod kernel;
mod transformer_engine;

use std::sync::atomic::{AtomicU32, Ordering};
use std::{process, thread};

use mxcast::backend::{Factories, Failure, Rank, register_at};
use tvm_ffi::{Array, Function, Result, String, tvm_ffi_dll_export_typed_func as export};

use self::factory::Factory;
use self::gate::Gated;
use crate::error::to_ffi;

/// Makes the dispatcher ask the factory under TransformerEngine's global name, whenever there is
/// one. Only the first call does anything.
pub fn install() {
    const DONE: u32 = u32::MAX;
    /// Zero, or the id of the process in which a thread is at it. A `Once` would leave the child of
    /// a `fork` waiting for that thread.
    static STATE: AtomicU32 = AtomicU32::new(0);
    loop {
        let state = STATE.load(Ordering::Acquire);
        if state == DONE {
            return;
        }
        let here = process::id();
        if state != here
            && STATE.compare_exchange(state, here, Ordering::Acquire, Ordering::Relaxed).is_ok()
        {
            let backend = Factories::Casts(Box::new(transformer_engine::GlobalFactory::default()));
            register_at(Rank::Global, "transformer_engine", backend).expect("the name is legal");
            return STATE.store(DONE, Ordering::Release);
        }
        thread::yield_now();
    }
}

/// What an error from a factory or a kernel means to the dispatcher.
fn to_failure(error: tvm_ffi::Error) -> Failure {
    match error.kind().as_str() {
        "mxcast.Interrupted" | "KeyboardInterrupt" => Failure::Interrupted,
        // The Python package has put the exception's own class in the message.
        "mxcast.Failure" => Failure::new(error.message()),
        kind => Failure::new(format_args!("{kind}: {}", error.message())),
    }
}

fn backend(factory: Function, verify: bool) -> Box<Factory> {
    Box::new(Factory { function: Gated::new(factory), verify })
}

fn register_backend(name: String, factory: Function, verify: bool, protocol: u32) -> Result<()> {
    let backend = backend(factory, verify);
    let factories =
        if protocol == 1 { Factories::Casts(backend) } else { Factories::Operations(backend) };
    register_at(Rank::User, &name, factories).map_err(to_ffi)
}

/// Sets up the backends that need no registering: TransformerEngine's, then the bundled one.
fn install_backends(name: String, bundled: Function) -> Result<()> {
    install();
    let factories = Factories::Both(backend(bundled.clone(), true), backend(bundled, true));
    register_at(Rank::Bundled, &name, factories).map_err(to_ffi)
}

fn backends() -> Result<Array<String>> {
    Ok(Array::new(mxcast::backends().into_iter().map(String::from).collect()))
}

/// Returns the selection before, for `restore_backend`.
fn use_backend(name: String) -> Result<Option<String>> {
    Ok(mxcast::use_backend(&name).map_err(to_ffi)?.keep().map(String::from))
}

fn restore_backend(name: Option<String>) -> Result<()> {
    mxcast::backend::select(name.as_deref());
    Ok(())
}

fn unregister_backend(name: String) -> Result<bool> {
    Ok(mxcast::unregister_backend(&name))
}

fn set_jit_enabled(enabled: bool) -> Result<()> {
    mxcast::set_jit_enabled(enabled);
    Ok(())
}

export!(register_backend, register_backend);
export!(install_backends, install_backends);
export!(unregister_backend, unregister_backend);
export!(backends, backends);
export!(use_backend, use_backend);
export!(restore_backend, restore_backend);
export!(set_jit_enabled, set_jit_enabled);
export!(jit_enabled, || Ok(mxcast::jit_enabled()));
export!(with_tensor_objects, |callee| Ok(kernel::with_tensor_objects(callee)));
export!(close_gate, || Ok(gate::close()));
export!(forget_other_threads, || {
    gate::forget_other_threads();
    Ok(())
});

//! The one way across the C boundary: failures and panics become a status or a C++ exception.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use mxcast::{Error, Result};

/// Exports C functions, whose bodies return a `Result`.
///
/// `fn mxcast_f(...)` returns a status, and passes any result through a last argument.
/// `fn nvte_f | mxcast_f(...)` also exports TransformerEngine's form, which throws.
macro_rules! c_functions {
    ($(fn $($name:ident)|+ ($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block)*) => {$(
        const _: () = { c_functions! { @one $($name)|+ ($($argument: $type),*) $(-> $result)? $body } };
    )*};
    (@one $name:ident | $twin:ident ($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block) => {
        c_functions! { @one $twin ($($argument: $type),*) $(-> $result)? $body }

        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) $(-> $result)? {
            $crate::boundary::guard(stringify!($name), || body($($argument),*))
                .unwrap_or_else(|_| $crate::boundary::throw_last_error())
        }
    };
    (@one $name:ident ($($argument:ident: $type:ty),*) -> $result:ty $body:block) => {
        fn body($($argument: $type),*) -> mxcast::Result<$result> $body

        c_functions! {
            @status $name ($($argument: $type,)* result: Option<&mut std::mem::MaybeUninit<$result>>) {
                $crate::pointers::required("result", result)?.write(body($($argument),*)?);
                Ok(())
            }
        }
    };
    (@one $name:ident ($($argument:ident: $type:ty),*) $body:block) => {
        #[allow(clippy::too_many_arguments, reason = "the header fixes them")]
        fn body($($argument: $type),*) -> mxcast::Result<()> $body

        c_functions! { @status $name ($($argument: $type),*) { body($($argument),*) } }
    };
    (@status $name:ident ($($argument:ident: $type:ty),*) $body:block) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $crate::boundary::Status {
            $crate::boundary::guard(stringify!($name), || $body)
                .err()
                .unwrap_or($crate::boundary::Status::Ok)
        }
    };
}

/// `mxcast_status`.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum Status {
    Ok = 0,
    Type = 1,
    Value = 2,
    Unavailable = 3,
    Cuda = 4,
    Interrupted = 5,
    Internal = 6,
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs the body of `function`. A failure or a panic becomes this thread's last error.
#[inline]
pub fn guard<T>(function: &str, body: impl FnOnce() -> Result<T>) -> Result<T, Status> {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(result) => result.map_err(|error| record_error(function, &error)),
        Err(panic) => Err(record_panic(function, &*panic)),
    }
}

#[cold]
fn record_error(function: &str, error: &Error) -> Status {
    record(format!("{function}: {error}"));
    match error {
        Error::Type(_) => Status::Type,
        Error::Value(_) => Status::Value,
        Error::Unavailable(_) => Status::Unavailable,
        Error::Cuda(_) => Status::Cuda,
        Error::Interrupted => Status::Interrupted,
        _ => Status::Internal,
    }
}

#[cold]
fn record_panic(function: &str, panic: &(dyn Any + Send)) -> Status {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
    record(format!("{function}: a bug in mxcast: {text}"));
    Status::Internal
}

fn record(message: String) {
    // A static destructor may call in after this thread's storage is gone.
    _ = LAST_ERROR.try_with(|last| last.replace(crate::pointers::c_string(&message)));
}

#[unsafe(no_mangle)]
extern "C" fn mxcast_last_error() -> *const c_char {
    LAST_ERROR
        .try_with(|last| last.borrow().as_ptr())
        .unwrap_or(c"a call failed while its thread was exiting".as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn mxcast_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Throws `std::runtime_error`. It must be called outside [`guard`], which would abort on it.
#[cold]
pub fn throw_last_error() -> ! {
    unsafe extern "C-unwind" {
        fn mxcast_throw(message: *const c_char) -> !;
    }
    // SAFETY: the message is a C string, which the exception copies.
    unsafe { mxcast_throw(mxcast_last_error()) }
}

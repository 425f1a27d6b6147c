//! Calling shared libraries that may not be installed.
//!
//! cudarc would take the first file that the dynamic loader finds under any of several names, even
//! a toolkit's stub of the driver or an NVRTC that is too old. So this crate chooses and loads the
//! libraries, and cudarc gives the types.

use std::path::Path;

use libloading::Library;

/// Declares a struct of functions that each return a `$status`, and its `resolve`.
macro_rules! functions {
    ($name:ident -> $status:ty { $($field:ident = $symbol:literal ($($argument:ty),*);)+ }) => {
        #[derive(Debug)]
        pub(crate) struct $name { $(pub $field: unsafe extern "C" fn($($argument),*) -> $status,)+ }

        impl $name {
            fn resolve(library: &'static libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: these are the library's signatures, and it stays loaded.
                unsafe { Ok(Self { $($field: *library.get($symbol)?,)+ }) }
            }
        }
    };
}

/// Loads one of NVIDIA's libraries, and never unloads it.
pub(crate) fn load_for_good(path: &Path) -> Result<&'static Library, String> {
    // SAFETY: the initialisers of the driver and of NVRTC ask nothing of the caller.
    match unsafe { Library::new(path) } {
        Ok(library) => Ok(Box::leak(Box::new(library))),
        Err(error) => Err(std::error::Error::source(&error).unwrap_or(&error).to_string()),
    }
}

//! Devices, launches and the cubin cache, on the fake driver in `tests/fake-cuda`.

mod cache;
mod compiler;
mod devices;
mod launches;
mod machine;
mod proof;
mod work;

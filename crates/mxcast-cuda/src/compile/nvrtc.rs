//! NVRTC, the run-time compiler.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::thread;

use cudarc::nvrtc::sys::nvrtcProgram as Program;
use mxcast_core::{Error, Result};

use super::discover;
use crate::library::load_for_good;
use crate::{Arch, Version};

/// What the log calls the translation unit.
pub(super) const SOURCE_NAME: &CStr = c"kernel.cu";

/// NVRTC recurses deeply, and the caller's stack may be small.
const STACK_BYTES: usize = 64 << 20;

type Strings = *const *const c_char;

functions! {
    Functions -> c_int {
        version = "nvrtcVersion"(*mut c_int, *mut c_int);
        architecture_count = "nvrtcGetNumSupportedArchs"(*mut c_int);
        architectures = "nvrtcGetSupportedArchs"(*mut c_int);
        create = "nvrtcCreateProgram"(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings);
        compile = "nvrtcCompileProgram"(Program, c_int, Strings);
        destroy = "nvrtcDestroyProgram"(*mut Program);
        log_size = "nvrtcGetProgramLogSize"(Program, *mut usize);
        log = "nvrtcGetProgramLog"(Program, *mut u8);
        cubin_size = "nvrtcGetCUBINSize"(Program, *mut usize);
        cubin = "nvrtcGetCUBIN"(Program, *mut u8);
        ptx_size = "nvrtcGetPTXSize"(Program, *mut usize);
        ptx = "nvrtcGetPTX"(Program, *mut u8);
    }
}

/// The loaded compiler.
#[derive(Debug)]
pub struct Nvrtc {
    functions: Functions,
    version: Version,
    path: PathBuf,
}

/// What a compile leaves.
pub(super) struct Output {
    /// A cubin or PTX, unless the compile failed.
    pub code: Option<Vec<u8>>,
    /// The compiler's messages.
    pub log: String,
}

impl Nvrtc {
    /// The library that `MXCAST_NVRTC` names or, without that, the best that suits the driver.
    pub fn get() -> Result<&'static Self> {
        static NVRTC: OnceLock<Result<Nvrtc>> = OnceLock::new();
        NVRTC.get_or_init(Self::find).as_ref().map_err(Error::clone)
    }

    fn find() -> Result<Self> {
        let found = match crate::variable("MXCAST_NVRTC") {
            Some(path) => Self::open(path.as_ref()).map_err(|reason| {
                format!("MXCAST_NVRTC is {path:?}, which is not NVRTC ({reason})")
            }),
            None => (discover::candidates().iter().find_map(|path| Self::open(path).ok()))
                .ok_or_else(|| "there is no NVRTC to compile GPU kernels with".into()),
        };
        found
            .map_err(|fault| Error::Unavailable(format!("{fault}: {}", discover::how_to_install())))
    }

    fn open(path: &Path) -> Result<Self, Box<dyn std::error::Error>> {
        let functions = Functions::resolve(load_for_good(path)?)?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: NVRTC writes two integers.
        unsafe { (functions.version)(&mut major, &mut minor) };
        let version = Version { major: major as u32, minor: minor as u32 };
        if version < Version::OLDEST {
            return Err(format!("version {version} is older than {}", Version::OLDEST).into());
        }
        let path =
            discover::file_holding(functions.version as *const c_void).unwrap_or(path.into());
        // NVRTC loads this by its bare name, which finds pip's copy only if it is already loaded.
        let _ = load_for_good(&path.with_file_name(format!("libnvrtc-builtins.so.{version}")));
        Ok(Self { functions, version, path })
    }

    /// Its version.
    pub fn version(&self) -> Version {
        self.version
    }

    /// The library's file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether it can build cubins for `arch`. If not, that GPU gets portable code.
    pub fn knows(&self, arch: Arch) -> bool {
        self.architectures().any(|sm| sm == arch.sm)
    }

    /// The compute capabilities that it can build for.
    pub(super) fn architectures(&self) -> impl Iterator<Item = u32> {
        let mut count = 0;
        // SAFETY: NVRTC writes one integer.
        unsafe { (self.functions.architecture_count)(&mut count) };
        let mut list = vec![0; count as usize];
        // SAFETY: NVRTC writes as many as it said.
        unsafe { (self.functions.architectures)(list.as_mut_ptr()) };
        list.into_iter().map(|sm| sm as u32)
    }

    /// Compiles `source`, which may include `headers`: pairs of name and text.
    pub(super) fn compile(
        &self,
        source: &str,
        headers: &[(&str, &str)],
        options: &[&str],
    ) -> Result<Output> {
        thread::scope(|scope| {
            thread::Builder::new()
                .name("mxcast-nvrtc".into())
                .stack_size(STACK_BYTES)
                .spawn_scoped(scope, || self.run(source, headers, options))
                .map_err(|error| Error::Cuda(format!("cannot start a thread for NVRTC: {error}")))?
                .join()
                .map_err(|panic| std::panic::resume_unwind(panic))
        })
    }

    fn run(&self, source: &str, headers: &[(&str, &str)], options: &[&str]) -> Output {
        let nvrtc = &self.functions;
        let source = CStrings::new([source]);
        let names = CStrings::new(headers.iter().map(|header| header.0));
        let texts = CStrings::new(headers.iter().map(|header| header.1));
        let options = CStrings::new(options.iter().copied());
        let mut program = null_mut();
        // SAFETY: each list has the length given with it. Each buffer has the size that NVRTC asks
        // for. The program is used only between its creation and its destruction.
        unsafe {
            let (source, name) = (source.pointers[0], SOURCE_NAME.as_ptr());
            let status = (nvrtc.create)(
                &mut program,
                source,
                name,
                names.len(),
                texts.as_ptr(),
                names.as_ptr(),
            );
            if status != 0 {
                return Output { code: None, log: format!("nvrtcCreateProgram returned {status}") };
            }
            let compiled = (nvrtc.compile)(program, options.len(), options.as_ptr()) == 0;
            let read = |size: unsafe extern "C" fn(_, _) -> c_int,
                        get: unsafe extern "C" fn(_, _) -> c_int| {
                let mut bytes = 0;
                size(program, &raw mut bytes);
                let mut buffer = vec![0; bytes];
                (bytes > 0 && get(program, buffer.as_mut_ptr()) == 0).then_some(buffer)
            };
            let log = read(nvrtc.log_size, nvrtc.log).unwrap_or_default();
            let code =
                || read(nvrtc.cubin_size, nvrtc.cubin).or_else(|| read(nvrtc.ptx_size, nvrtc.ptx));
            let code = compiled.then(code).flatten();
            (nvrtc.destroy)(&mut program);
            Output { code, log: String::from_utf8_lossy(&log).trim_end_matches('\0').into() }
        }
    }
}

/// An array of C strings.
struct CStrings {
    pointers: Vec<*const c_char>,
    _owners: Vec<CString>,
}

impl CStrings {
    fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> Self {
        let own = |text| CString::new(text).expect("kernel sources and options hold no NUL");
        let owners: Vec<_> = texts.into_iter().map(own).collect();
        Self { pointers: owners.iter().map(|text| text.as_ptr()).collect(), _owners: owners }
    }

    fn len(&self) -> c_int {
        self.pointers.len() as c_int
    }

    fn as_ptr(&self) -> Strings {
        self.pointers.as_ptr()
    }
}

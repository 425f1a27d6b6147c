//! The few lines of C++ that turn a function of the headers into a kernel.

use std::ffi::CStr;

use mxcast_core::layout::Packing;
use mxcast_core::{Direction, ScaleType};

use super::arguments::Argument;
use crate::Arch;

/// The name of the one kernel in every stub.
pub(crate) const ENTRY: &CStr = c"mxcast";

/// One kernel, for any architecture.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Stub {
    /// What errors call it.
    pub name: String,
    /// The header that declares `function`, without its extension.
    pub header: &'static str,
    /// The types that `function` is instantiated with.
    pub definitions: String,
    /// The device function that does the work.
    pub function: String,
    /// The name and size of that function's argument.
    pub argument: (&'static str, usize),
    /// The threads of a block.
    pub threads: u32,
    /// The blocks that must fit on a multiprocessor, which bounds a thread's registers.
    pub resident_blocks: u32,
    /// The dynamic shared memory of a block, in bytes.
    pub shared_memory: u32,
}

impl Stub {
    /// The kernel that calls `function` on an `A`.
    pub(super) fn new<A: Argument>(
        name: String,
        header: &'static str,
        function: impl Into<String>,
        threads: u32,
    ) -> Self {
        Self {
            name,
            header,
            definitions: String::new(),
            function: function.into(),
            argument: (A::NAME, size_of::<A>()),
            threads,
            resident_blocks: 1,
            shared_memory: 0,
        }
    }

    /// The whole translation unit, on the code path of `arch`.
    ///
    /// The stub alone releases the next kernel, so that no kernel can do so unasked.
    pub fn source(&self, &Arch { sm, fp8, fp4, e8m0, .. }: &Arch) -> String {
        let Self { header, definitions, function, threads, resident_blocks, .. } = self;
        let (entry, (argument, size)) = (ENTRY.to_string_lossy(), self.argument);
        format!(
            "#define ARCH {sm}
#define HAS_FP8 {fp8}
#define HAS_FP4 {fp4}
#define HAS_E8M0 {e8m0}
#include \"{header}.cuh\"

{definitions}

static_assert(sizeof({argument}) == {size}, \"the host and the device disagree\");

extern \"C\" __global__ void __launch_bounds__({threads}, {resident_blocks})
{entry}(const __grid_constant__ {argument} arguments, u32 successor_is_ours) {{
  if (successor_is_ours) ptx::release_successor();
  {function}(arguments);
}}
"
        )
    }
}

/// The members that say how a format is stored.
pub(super) fn storage(
    packing: impl Into<Packing>,
    scale_type: ScaleType,
    swizzle: bool,
    row_scaled: bool,
) -> String {
    let packing @ Packing { format, .. } = packing.into();
    let transposes = packing.transposes(Direction::Columnwise);
    let (element, block) = (format.element_dtype(), format.block_size());
    format!(
        "using Element = {element:?};
  using ScaleType = {scale_type:?};
  static constexpr int BLOCK = {block};
  static constexpr bool SWIZZLE = {swizzle}, ROW_SCALED = {row_scaled}, TRANSPOSES = {transposes};"
    )
}

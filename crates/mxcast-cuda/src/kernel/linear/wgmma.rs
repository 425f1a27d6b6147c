//! The kernel that multiplies with Hopper's copy engine and `wgmma`: `linear_wgmma.cuh`.

use std::ptr;

use cudarc::driver::sys::{
    CUtensorMap, CUtensorMapDataType as DataType, CUtensorMapFloatOOBfill as Fill,
    CUtensorMapInterleave as Interleave, CUtensorMapL2promotion as Promotion,
    CUtensorMapSwizzle as Swizzle,
};
use mxcast_core::linear::LinearConfig;
use mxcast_core::{Format, Result};

use super::tiles::{MOST_SPLITS, Problem};
use super::{LinearArguments, definitions, operand_type};
use crate::Context;
use crate::driver::Check;
use crate::function::{Function, Queue};
use crate::kernel::Stub;
use crate::kernel::arguments::Address;

/// What a multiprocessor of sm_90 has.
const SHARED_BYTES: u32 = 228 << 10;
const REGISTERS: u32 = 64 << 10;

const WARPGROUP: u32 = 128;
const MOST_STAGES: u32 = 12;
/// The bytes of a token in one box of x.
const X_BOX_BYTES: u32 = 128;

arguments! {
    TiledLinearArguments { x_map: [u64; 16], weight_map: [u64; 16], linear: LinearArguments, padding: [u64; 6] }
}

/// The launch shape of one such kernel.
#[derive(Clone, Copy, Debug)]
pub(super) struct WgmmaTile {
    pub tokens: u32,
    /// Those that multiply, 64 rows of the weight each. One more feeds them.
    pub warpgroups: u32,
    /// The bytes of a row of the weight in one stage, if that makes at least 128 columns.
    pub row_bytes: u32,
    /// The chunks of 32 columns that are decoded while the last ones are multiplied.
    pub batch: u32,
    /// The thread blocks that share a multiprocessor.
    pub resident: u32,
}

impl WgmmaTile {
    pub fn rows(&self) -> u32 {
        64 * self.warpgroups
    }

    /// The columns of a stage, and their bytes in a row of the weight.
    fn stage(&self, format: Format) -> (u32, u32) {
        let bits = format.element_bits() as u32;
        let cols = (8 * self.row_bytes / bits).max(128);
        (cols, cols * bits / 8)
    }

    pub fn stub(&self, config: &LinearConfig) -> Stub {
        let Self { tokens, warpgroups, batch, resident, .. } = *self;
        let (rows, threads) = (self.rows(), WARPGROUP * (warpgroups + 1));
        let (cols, row_bytes) = self.stage(config.weight.format);

        // A stage needs two batches; see `WarpgroupProduct`.
        let batch = batch.min(cols / 64);

        // A stage has two barriers. The driver keeps 1 KiB of each block, and aligning takes another.
        let stage_bytes = 2 * tokens * cols + rows * row_bytes + 16;
        let stages = ((SHARED_BYTES / resident - 2048) / stage_bytes).min(MOST_STAGES);
        let shared_memory = stages * stage_bytes + 1024;

        // The warpgroup that feeds gives its registers to the others. They come in eights.
        let each = REGISTERS / resident / threads / 8 * 8;
        let reader = ((each * (warpgroups + 1) - 32) / warpgroups / 8 * 8).min(232);
        let filler = each * (warpgroups + 1) - reader * warpgroups;

        // Permuting costs by the token, and saves by the row. Experts fill about half of a tile.
        let permuted = u32::from(tokens >> u32::from(config.experts) <= 16 && warpgroups > 1);
        let sizes = format!(
            "THREADS = {threads}, TOKENS = {tokens}, ROWS = {rows}, STAGE_COLS = {cols}, \
             PERMUTED = {permuted}, BATCH = {batch}, STAGES = {stages}, SHARED_BYTES = {shared_memory}, \
             MOST_SPLITS = {MOST_SPLITS}, READER_REGISTERS = {reader}, FILLER_REGISTERS = {filler}"
        );
        let name = format!("{config:?} with {self:?}");
        Stub {
            definitions: self.instruction(config) + &definitions(config, &sizes),
            resident_blocks: resident,
            shared_memory,
            ..Stub::new::<TiledLinearArguments>(
                name,
                "linear_wgmma",
                "linear_wgmma<Config>",
                threads,
            )
        }
    }

    /// The definition of `hopper::wgmma`, which has to name each of its sums.
    fn instruction(&self, config: &LinearConfig) -> String {
        let (tokens, sums) = (self.tokens, self.tokens / 2);
        let list =
            |count, item: &dyn Fn(u32) -> String| Vec::from_iter((0..count).map(item)).join(", ");
        let operand = format!("{:?}", operand_type(config)).to_lowercase();
        format!(
            r#"template <> INLINE void hopper::wgmma<{tokens}>(float (&sums)[{sums}], const u32 (&a)[4], u64 b) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{tokens}k16.f32.{operand}.{operand} {{{}}}, {{{}}}, %{}, 1, 1, 1, 0;"
               : {} : {}, "l"(b));
}}

"#,
            list(sums, &|i| format!("%{i}")),
            list(4, &|i| format!("%{}", sums + i)),
            sums + 4,
            list(sums, &|i| format!(r#""+f"(sums[{i}])"#)),
            list(4, &|i| format!(r#""r"(a[{i}])"#)),
        )
    }

    /// `linear` names the blocks of a cluster.
    pub fn launch(
        &self,
        kernel: &Function,
        format: Format,
        problem: &Problem,
        linear: LinearArguments,
        queue: Queue,
    ) -> Result<()> {
        let x = Boxes {
            data: linear.x,
            element: DataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
            size: [problem.cols, problem.tokens],
            stride: 2 * linear.x_stride,
            box_size: [X_BOX_BYTES / 2, self.tokens],
            box_bytes: X_BOX_BYTES,
        };
        let (row_bytes, (_, box_bytes)) = (format.data_bytes(problem.cols), self.stage(format));
        let weight = Boxes {
            data: linear.weight.data,
            element: DataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
            size: [row_bytes, problem.experts.unwrap_or(1) * problem.rows],
            stride: row_bytes as u64,
            box_size: [box_bytes, self.rows()],
            box_bytes,
        };
        let (x_map, weight_map) = (x.map(queue.context)?, weight.map(queue.context)?);
        let tiles = problem.most_tiles(self.rows(), self.tokens);
        let blocks = match linear.splits {
            1 => tiles.min(self.resident as usize * problem.multiprocessors),
            splits => tiles * splits as usize,
        };
        let arguments = TiledLinearArguments { x_map, weight_map, linear, padding: [0; 6] };
        queue.in_clusters_of(linear.splits).launch(kernel, blocks, &arguments)
    }
}

/// A matrix that the copy engine reads in boxes. Sizes give the columns first.
struct Boxes {
    data: Address,
    element: DataType,
    size: [usize; 2],
    /// In bytes.
    stride: u64,
    box_size: [u32; 2],
    /// The bytes of a box's row, 64 or 128, which is also the width of its swizzle.
    box_bytes: u32,
}

impl Boxes {
    fn map(&self, context: &Context) -> Result<[u64; 16]> {
        let mut map = CUtensorMap { opaque: [0; 16] };
        let swizzle = match self.box_bytes {
            64 => Swizzle::CU_TENSOR_MAP_SWIZZLE_64B,
            _ => Swizzle::CU_TENSOR_MAP_SWIZZLE_128B,
        };
        // SAFETY: the driver reads two sizes, one stride, two box sizes and two steps, and writes
        // one map. It does not touch the matrix.
        unsafe {
            (context.driver().encode_tensor_map)(
                &mut map,
                self.element,
                2,
                ptr::without_provenance_mut(self.data as usize),
                self.size.map(|size| size as u64).as_ptr(),
                &self.stride,
                self.box_size.as_ptr(),
                [1, 1].as_ptr(),
                Interleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                Promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                Fill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        }
        .or_cannot("describe a matrix to the copy engine")?;
        Ok(map.opaque)
    }
}

//! The real NVRTC compiles the kernels for every architecture in the table. Nothing is run.

use mxcast_core::config::{
    DecodeConfig, EpilogueConfig, KernelConfig, PassConfig, Scheme, TransformConfig,
};
use mxcast_core::linear::{LinearConfig, Storage};
use mxcast_core::norm::{NormConfig, NormKind};
use mxcast_core::{Activation, Direction, ErrorMetric, Float, Format, Recipe, ScaleType};
use mxcast_cuda::Arch;
use mxcast_cuda::compile::{Nvrtc, Program};
use object::{Object, ObjectSection};
use rayon::prelude::*;

/// What a block may declare on any GPU. More has to be dynamic.
const STATIC_SHARED_BYTES: u64 = 48 * 1024;
/// What the compiler adds to a cubin's shared section for the driver, from sm_90 on.
const RESERVED_SHARED_BYTES: u64 = 1024;

fn scheme(format: Format) -> Scheme {
    Recipe::new(format).scheme(false).unwrap()
}

fn both(format: Format) -> Scheme {
    Scheme { columnwise: true, swizzle: true, ..scheme(format) }
}

fn cast(dtype: Float, scheme: Scheme) -> PassConfig {
    PassConfig::new(dtype, EpilogueConfig::Blocks(scheme))
}

fn decode(format: Format, dtype: Float) -> DecodeConfig {
    DecodeConfig {
        format,
        scale_type: scheme(format).scale_type,
        direction: Direction::Rowwise,
        swizzle: false,
        row_scaled: false,
        rotated: false,
        transpose: false,
        grouped: false,
        ragged: false,
        dtype,
    }
}

/// Each format each way and each input type: between them, every instruction that differs.
fn conversions() -> Vec<KernelConfig> {
    let types = Float::ALL.iter().rev().cycle();
    let pairs = Format::ALL.iter().zip(types);
    pairs
        .flat_map(|(&format, &dtype)| {
            [
                KernelConfig::Pass(cast(dtype, scheme(format))),
                KernelConfig::Decode(decode(format, dtype)),
            ]
        })
        .collect()
}

/// Every stage, and the kernels with the most shared memory.
fn stages() -> Vec<KernelConfig> {
    let (bf16, nvfp4) = (Float::BF16, both(Format::Nvfp4));
    let norm = TransformConfig::Norm(NormConfig {
        kind: NormKind::Layer,
        weight_dtype: Float::F32,
        bias: true,
        zero_centered: true,
        measures: true,
        residual: true,
    });
    let per_row = Scheme { row_scaled: true, ..scheme(Format::Nvfp4) };
    let passes = [
        PassConfig { transform: Some(norm), finds_amax: true, ..cast(bf16, per_row) },
        PassConfig { finds_amax: true, ..cast(bf16, scheme(Format::Nvfp4)) },
        PassConfig {
            activation: Some(Activation::Swiglu),
            backward: true,
            interleaved: true,
            transform: Some(TransformConfig::Factors { gradient: true }),
            grouped: true,
            ragged: true,
            ..cast(Float::F16, Scheme { search: true, importance: true, ..scheme(Format::Mxfp4) })
        },
        PassConfig {
            transform: Some(TransformConfig::Decode(Format::Mxfp8E5m2)),
            grouped: true,
            ragged: true,
            ..cast(Float::F32, Scheme { transpose: true, ..both(Format::Mxfp8) })
        },
        cast(Float::F32, Scheme { block_2d: true, ..both(Format::Mxfp4) }),
        cast(Float::F32, Scheme { row_scaled: true, scale_type: ScaleType::UE5M3, ..nvfp4 }),
        cast(bf16, Scheme { hadamard: true, stochastic: true, ..nvfp4 }),
        cast(Float::F16, Scheme { four_over_six: Some(ErrorMetric::Mse), ..scheme(Format::Nvfp4) }),
        PassConfig {
            activation: Some(Activation::Swiglu),
            backward: true,
            grouped: true,
            dbias: true,
            amax: true,
            ..cast(bf16, both(Format::Mxfp8))
        },
        PassConfig {
            activation: Some(Activation::Gelu),
            ..PassConfig::new(bf16, EpilogueConfig::Values(Float::F16))
        },
        PassConfig { amax: true, ..PassConfig::new(bf16, EpilogueConfig::RotatedAmax) },
        PassConfig::new(bf16, EpilogueConfig::RotatedValues),
        PassConfig::new(bf16, EpilogueConfig::LineAmax { rows: true, columns: true }),
    ];
    let transposed = DecodeConfig {
        direction: Direction::Columnwise,
        swizzle: true,
        grouped: true,
        ..decode(Format::Nvfp4, Float::F32)
    };
    let others = [
        KernelConfig::Decode(transposed),
        KernelConfig::Decode(DecodeConfig { rotated: true, dtype: bf16, ..transposed }),
        KernelConfig::Relayout { ragged: false },
        KernelConfig::Relayout { ragged: true },
        KernelConfig::SumBias,
        KernelConfig::Clear,
        KernelConfig::Upload,
        KernelConfig::Gather,
        KernelConfig::Offsets,
    ];
    passes.map(KernelConfig::Pass).into_iter().chain(others).collect()
}

/// Between them, both widths of element, both kinds of scale and both types of x.
fn products() -> [KernelConfig; 2] {
    let product = |format, swizzle, experts, dtype| {
        let scale_type = scheme(format).scale_type;
        let weight = Storage { format, scale_type, swizzle, row_scaled: false };
        KernelConfig::Linear(LinearConfig { weight, quantized_x: None, experts, dtype })
    };
    [
        product(Format::Nvfp4, false, true, Float::BF16),
        product(Format::Mxfp8, true, false, Float::F16),
    ]
}

/// Compiles the kernels of `configs`, checks their shared memory, and returns the most that is static.
fn check(configs: &[KernelConfig], arch: Arch) -> Option<u64> {
    let check = |program: Program| {
        let image = program.compile().unwrap_or_else(|error| panic!("{error}"));
        if !Nvrtc::get().unwrap().knows(arch) {
            assert!(String::from_utf8_lossy(&image.code).contains(".target sm_"), "it must be PTX");
            return 0;
        }
        let cubin = object::File::parse(&*image.code).expect("a known architecture gets a cubin");
        let shared: u64 = (cubin.sections())
            .filter(|section| section.name().is_ok_and(|name| name.starts_with(".nv.shared.")))
            .map(|section| section.size())
            .sum();
        let declared = shared.saturating_sub(RESERVED_SHARED_BYTES);
        let fits = declared as usize + program.shared_memory() <= arch.shared_memory;
        assert!(declared <= STATIC_SHARED_BYTES && fits, "{program:?} declares {declared} bytes");
        shared
    };
    // The portable code of one architecture is that of the others.
    let mut programs = Program::all(configs, arch.into());
    programs.retain(|program| program.target() == arch.into() || arch.sm == 100);
    programs.into_par_iter().map(check).max()
}

#[test]
fn every_architecture_has_every_conversion() {
    let configs = conversions();
    Arch::ALL.par_iter().for_each(|&arch| _ = check(&configs, arch));
}

#[test]
fn every_stage_compiles_on_each_code_path_and_fits_its_shared_memory() {
    // The last of each kind: sm_87, sm_90 and sm_121, which has 99 KiB.
    let paths = Arch::ALL.chunk_by(|a, b| (a.fp8, a.fp4, a.e8m0) == (b.fp8, b.fp4, b.e8m0));
    for &arch in paths.filter_map(<[Arch]>::last) {
        let most = check(&stages(), arch);
        assert!(most > Some(4 * RESERVED_SHARED_BYTES), "no shared section was found on {arch}");
    }
}

#[test]
fn every_tile_of_a_product_compiles_and_fits_its_shared_memory() {
    for &arch in Arch::ALL.iter().filter(|arch| [80, 90, 121].contains(&arch.sm)) {
        let most = check(&products(), arch);
        assert!(most > Some(4 * RESERVED_SHARED_BYTES), "no shared section was found on {arch}");
    }
}

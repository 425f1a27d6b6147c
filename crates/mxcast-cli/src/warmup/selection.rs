//! Which kernels to compile. The core plans each chosen cast, and its jobs name the kernels.

use std::collections::HashSet;
use std::ptr;
use std::str::FromStr;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use mxcast::{Activation, Device, Format, Recipe, Request};
use mxcast_core::config::{DecodeConfig, KernelConfig};
use mxcast_core::job::{Job, Plan};
use mxcast_core::linear::{LinearConfig, Storage};
use mxcast_core::{Direction, Float};

use super::extra::Extra;
use crate::sample::{Arena, Runner, Sample};

/// The small kernels that any cast may need beside its own.
const UTILITIES: [KernelConfig; 7] = [
    KernelConfig::Clear,
    KernelConfig::Gather,
    KernelConfig::Offsets,
    KernelConfig::Relayout { ragged: false },
    KernelConfig::Relayout { ragged: true },
    KernelConfig::SumBias,
    KernelConfig::Upload,
];

/// The casts to compile kernels for, each with compact and swizzled scales and its dequantize.
#[derive(clap::Args)]
pub struct Selection {
    /// The formats: mxfp8, mxfp8_e5m2, nvfp4, mxfp4
    #[arg(long, value_delimiter = ',', default_value = "all")]
    format: Vec<Choice<Format>>,
    /// The types of the input: bfloat16, float16, float32
    #[arg(long, value_delimiter = ',', default_value = "all")]
    dtype: Vec<Choice<Float>>,
    /// The copies that one cast writes
    #[arg(long, value_delimiter = ',', default_value = "all")]
    direction: Vec<Copies>,
    /// Add these fused activations, such as gelu or swiglu, forward and backward
    #[arg(long, value_delimiter = ',')]
    activation: Vec<Choice<Activation>>,
    /// Add every legal combination of these options. Each one about doubles the work
    #[arg(long, value_delimiter = ',', value_name = "OPTION")]
    with: Vec<Extra>,
}

/// One value of a list, or `all`.
#[derive(Clone, Copy)]
pub struct Choice<T>(Option<T>);

impl<T: FromStr> FromStr for Choice<T> {
    type Err = T::Err;

    fn from_str(name: &str) -> Result<Self, T::Err> {
        (name != "all").then(|| name.parse()).transpose().map(Self)
    }
}

impl<T: Copy> Choice<T> {
    /// The values that `chosen` stands for.
    pub fn expand(chosen: &[Self], all: &[T]) -> Vec<T> {
        chosen.iter().map(|choice| choice.0).collect::<Option<_>>().unwrap_or_else(|| all.to_vec())
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Copies {
    Rowwise,
    Columnwise,
    Both,
    All,
}

impl Copies {
    /// The values of `rowwise` and `columnwise`.
    fn flags(self) -> &'static [(bool, bool)] {
        match self {
            Self::Rowwise => &[(true, false)],
            Self::Columnwise => &[(false, true)],
            Self::Both => &[(true, true)],
            Self::All => &[(true, false), (false, true), (true, true)],
        }
    }
}

/// The product whose weight is stored as `decode` reads it. A quantized `x` is stored alike.
fn product(decode: &KernelConfig, quantized_x: bool) -> Option<KernelConfig> {
    let KernelConfig::Decode(DecodeConfig {
        direction: Direction::Rowwise,
        dtype: dtype @ (Float::BF16 | Float::F16),
        format,
        scale_type,
        swizzle,
        row_scaled,
        grouped: experts,
        ..
    }) = *decode
    else {
        return None;
    };
    let weight = Storage { format, scale_type, swizzle, row_scaled };
    let quantized_x = quantized_x.then_some(weight);
    Some(KernelConfig::Linear(LinearConfig { weight, quantized_x, experts, dtype }))
}

/// Collects the configurations of the jobs that it is asked to run.
#[derive(Default)]
struct Planner(HashSet<KernelConfig>);

impl Runner for Planner {
    fn run<'a>(&mut self, request: &impl Request<'a>) -> mxcast::Result<()> {
        let mut plan = Plan::default();
        request.plan(&mut plan)?;
        // Whether a GPU runs the jobs one by one or fused depends on their size.
        let fused = plan.fused(usize::MAX).or(plan.with_gradient_fused().map(Job::Pass));
        self.0.extend(plan.jobs().chain(&fused).map(Job::config));
        Ok(())
    }
}

impl Planner {
    /// Adds the kernels of `sample`, and says whether it is a legal cast.
    fn add(&mut self, sample: &Sample) -> bool {
        let mut own = Planner::default();
        // With a given amax, the cast itself does what the amax pass would have done on its way.
        for given_amax in [false, true] {
            // SAFETY: nothing is run, so the memory need not exist.
            let mut arena =
                unsafe { Arena::new(ptr::without_provenance_mut(1 << 40), Device::Cuda(0)) };
            // An illegal cast is refused before it plans any job.
            let _ = Sample { given_amax, ..*sample }.run(&mut arena, &mut own);
        }
        self.0.extend(&own.0);
        !own.0.is_empty()
    }
}

impl Selection {
    /// The kernels of every legal cast that was chosen.
    pub fn configs(&self) -> Result<Vec<KernelConfig>> {
        let mut planner = Planner(UTILITIES.into());
        let mut samples = self.samples();
        samples.retain(|sample| planner.add(sample));
        for extra in Extra::value_variants() {
            let named = *extra != Extra::All && self.with.contains(extra);
            if named || self.with.contains(&Extra::All) {
                let variants = samples.iter().flat_map(|&sample| extra.variants(sample));
                let legal: Vec<_> = variants.filter(|sample| planner.add(sample)).collect();
                let products: Vec<_> = (planner.0.iter())
                    .filter(|_| matches!(extra, Extra::Linear | Extra::QuantizedX))
                    .filter_map(|config| product(config, *extra == Extra::QuantizedX))
                    .collect();
                planner.0.extend(&products);
                ensure!(
                    !named || !legal.is_empty() || !products.is_empty(),
                    "--with {} suits none of the chosen formats, dtypes, directions and other options",
                    extra.to_possible_value().unwrap_or_default().get_name()
                );
                samples.extend(legal);
            }
        }
        Ok(planner.0.into_iter().collect())
    }

    /// The chosen casts, without any [`Extra`].
    fn samples(&self) -> Vec<Sample> {
        let mut functions = vec![(None, false)];
        for activation in Choice::expand(&self.activation, Activation::ALL) {
            functions.extend([false, true].map(|backward| (Some(activation), backward)));
        }
        let mut recipes = Vec::new();
        for format in Choice::expand(&self.format, Format::ALL) {
            for &flags in self.direction.iter().flat_map(|copies| copies.flags()) {
                let mut recipe = Recipe::new(format);
                (recipe.rowwise, recipe.columnwise) = flags;
                recipes.push(recipe);
                recipe.swizzle = true;
                recipes.push(recipe);
            }
        }
        let mut samples = Vec::new();
        for dtype in Choice::expand(&self.dtype, Float::ALL) {
            for &(activation, backward) in &functions {
                let sample =
                    |&recipe| Sample { activation, backward, ..Sample::new(recipe, dtype) };
                samples.extend(recipes.iter().map(sample));
            }
        }
        samples
    }
}

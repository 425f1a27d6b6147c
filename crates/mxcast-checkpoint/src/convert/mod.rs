//! From a Hugging Face model to a quantized checkpoint, or back to a plain model.
//!
//! The [`plan`] is made from headers alone, so nearly every refusal comes before the first write.

mod advice;
mod companions;
mod declare;
mod destination;
mod exclusions;
mod execute;
mod inputs;
mod output;
mod plan;
mod restack;
mod rounding;
mod survey;

use std::fs;
use std::path::{Path, PathBuf};

use mxcast::{ErrorMetric, Format, Recipe};
use serde::{Serialize, Serializer};

pub use self::advice::{Advice, Status};
use self::companions::Companions;
use self::destination::Destination;
use self::output::Shards;
use self::plan::{Linear, Plan};
use crate::error::{Attempt, refuse};
use crate::read::{Calibration, Model, Source};
use crate::scheme::{FORMATS, Layout};
use crate::{Distortion, Layer, Progress, Reason, Result, anatomy};

/// How to convert. Start from [`Options::new`] and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// NVFP4, MXFP8 or MXFP4; `None` for a plain model, with quantized weights widened to bf16.
    pub format: Option<Format>,
    /// The layout. gpt-oss in MXFP4 gets its own instead.
    pub layout: Layout,
    /// More modules to leave as they are: parts of names, globs or `re:` patterns.
    pub ignore: Vec<String>,
    /// Modules to quantize although they would stay by default. `ignore` wins over it.
    pub include: Vec<String>,
    /// NVFP4: try two scales for each block, and keep the one with the smaller squared error.
    pub four_over_six: bool,
    /// NVFP4 and MXFP4: give each block the scale, among its neighbours, with the least error.
    pub search: bool,
    /// A file that `mxcast calibrate` wrote. It implies a search, which it weights.
    pub calibration: Option<PathBuf>,
    /// Declare that the layers' inputs are quantized too. NVFP4 needs a calibration for that.
    pub activations: bool,
    /// Replace the destination if it exists.
    pub force: bool,
    /// Plan, and write nothing.
    pub dry_run: bool,
}

impl Options {
    /// The defaults for `format`.
    pub fn new(format: impl Into<Option<Format>>) -> Self {
        Self {
            format: format.into(),
            layout: Layout::CompressedTensors,
            ignore: Vec::new(),
            include: Vec::new(),
            four_over_six: false,
            search: false,
            calibration: None,
            activations: false,
            force: false,
            dry_run: false,
        }
    }

    fn check(&self) -> Result<()> {
        let Some(format) = self.format else {
            let given = [
                ("--layout", self.layout != Layout::CompressedTensors),
                ("--ignore", !self.ignore.is_empty()),
                ("--include", !self.include.is_empty()),
                ("--four-over-six", self.four_over_six),
                ("--search", self.search),
                ("--calibration", self.calibration.is_some()),
                ("--activations", self.activations),
            ];
            if let Some((option, _)) = given.iter().find(|(_, is_given)| *is_given) {
                refuse!("{option} says how to quantize, and --format bf16 quantizes nothing");
            }
            return Ok(());
        };
        if !FORMATS.contains(&format) {
            refuse!("the format is {format}: a checkpoint holds nvfp4, mxfp8 or mxfp4");
        } else if self.layout == Layout::GptOss {
            refuse!("the layout is {}: the model decides where that one is used", self.layout);
        }
        match self.search_option() {
            Some(option) if !format.packs_pairs() => {
                refuse!(
                    "{option} chooses the scales of nvfp4 and mxfp4, and the format is {format}"
                )
            }
            Some(option) if self.four_over_six => {
                refuse!("{option} and --four-over-six both choose the scales: pass only {option}")
            }
            _ => self.recipe(format).map(drop),
        }
    }

    /// The option that asks for a search, if any does.
    fn search_option(&self) -> Option<&'static str> {
        self.calibration.as_ref().map(|_| "--calibration").or(self.search.then_some("--search"))
    }

    fn recipe(&self, format: Format) -> Result<Recipe> {
        let mut recipe = Recipe::new(format);
        recipe.search = self.search_option().is_some();
        if self.four_over_six {
            recipe.four_over_six = Some(ErrorMetric::Mse);
            recipe.check_storage().map_err(mxcast::Error::from)?;
            // The lower bound leaves the largest blocks room for their second scale.
            recipe.scale_bound = Some(256);
        }
        Ok(recipe)
    }
}

/// What a conversion did, or would do.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// The format's name.
    pub format: &'static str,
    /// The layout's name, unless the output is a plain model.
    pub layout: Option<&'static str>,
    /// Whether the checkpoint declares quantized activations.
    pub activations: bool,
    /// Whether nothing was written.
    pub dry_run: bool,
    /// The size of the source's shards.
    pub source_bytes: u64,
    /// The size of the output's shards.
    pub output_bytes: u64,
    /// The error of all quantized layers together.
    pub error: Option<Distortion>,
    /// The quantized layers.
    pub quantized: Vec<Layer>,
    /// If FP4 layers of the source became FP4 again: those whose values could not all be kept.
    pub inexact: Option<Vec<String>>,
    /// The modules that stay as they are.
    pub skipped: Vec<Skipped>,
    /// The files that were copied beside the weights.
    pub copied: Vec<String>,
    /// The source's other files and folders.
    pub not_copied: Vec<String>,
    /// What is known of each loader and a checkpoint of this kind.
    pub loaders: Vec<Advice>,
    /// What the user should know before serving the checkpoint.
    pub warnings: Vec<String>,
}

/// A module that stays as it is.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Skipped {
    /// The module's name.
    pub name: String,
    /// Why it stays.
    #[serde(serialize_with = "by_name")]
    pub reason: Reason,
}

fn by_name<S: Serializer>(reason: &Reason, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(reason.name())
}

/// Converts the model in the folder `source`. `destination` appears whole or not at all.
pub fn convert(
    source: &Path,
    destination: &Path,
    options: &Options,
    progress: Progress,
) -> Result<Summary> {
    options.check()?;
    let model = Model::open(source)?;
    let (source, hints) = (Source::new(&model)?, anatomy::hints(&model));
    let companions = Companions::find(&model)?;
    let destination = Destination::new(destination, &model, &companions, options.force)?;
    let calibration = options.calibration.as_deref().map(|path| Calibration::open(path, &source));
    let calibration = calibration.transpose()?;
    let plan = Plan::new(&source, &hints, calibration.as_ref(), options)?;
    let shards = Shards::new(&plan)?;
    let configs = declare::files(&model, &plan, &hints)?;
    let mut quantized: Vec<_> = plan.linears().map(Linear::layer).collect();

    if !options.dry_run {
        let staging = destination.stage()?;
        companions.copy_to(staging.folder())?;
        let output = shards.create(staging.folder())?;
        let errors = execute::run(&plan, options, &output, progress)?;
        quantized.iter_mut().zip(errors).for_each(|(layer, error)| layer.error = Some(error));
        output.finish()?;
        for (name, text) in configs {
            let path = staging.folder().join(name);
            fs::write(&path, text).or_cannot("write", &path)?;
        }
        staging.publish()?;
    }
    let inexact = inexact(&plan, &quantized);
    quantized.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    let loaders = advice::loaders(&source, &plan, &hints);
    let mut warnings = plan.warnings.clone();
    warnings.extend(plan.scheme.into_iter().flat_map(|s| advice::about_the_values(s, &quantized)));
    warnings.extend(advice::about_the_plan(&source, &plan));
    warnings.extend(advice::about_the_loaders(&loaders, &plan));
    warnings.extend(companions.warnings);
    let skipped = plan.survey.skipped.into_iter().map(|(name, reason)| Skipped { name, reason });
    Ok(Summary {
        format: options.format.map_or("bf16", Format::name),
        layout: plan.scheme.map(|scheme| scheme.layout.name()),
        activations: plan.activations,
        dry_run: options.dry_run,
        source_bytes: model.size(),
        output_bytes: shards.size(),
        error: plan.scheme.and(quantized.iter().map(|layer| layer.error).sum()),
        quantized,
        inexact,
        skipped: skipped.collect(),
        copied: companions.copied,
        not_copied: companions.not_copied,
        loaders,
        warnings,
    })
}

/// [`Summary::inexact`], from the layers in the plan's order.
fn inexact(plan: &Plan, layers: &[Layer]) -> Option<Vec<String>> {
    /// What the rounding of a global scale's reciprocal explains.
    const NOISE: f64 = 1e-6;

    let format = plan.scheme?.format;
    let mut inexact = None::<Vec<_>>;
    for (Linear { weight, .. }, layer) in plan.linears().zip(layers) {
        let tolerance = match weight.fp4_format() {
            Some(Format::Mxfp4) if format.packs_pairs() => 0.0,
            Some(stored) if stored == format => NOISE,
            _ => continue,
        };
        let name = layer.error?.exceeds(tolerance).then(|| layer.name.clone());
        inexact.get_or_insert_default().extend(name);
    }
    inexact.iter_mut().for_each(|names| names.sort_unstable());
    inexact
}

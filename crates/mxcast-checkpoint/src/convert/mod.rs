//! From a Hugging Face model to a weight-only compressed-tensors checkpoint.
//!
//! The [`plan`] is made from headers alone, so nearly every refusal comes before the first write.

mod companions;
mod destination;
mod execute;
mod ignore;
mod output;
mod plan;

use std::fs;
use std::path::Path;

use mxcast::{ErrorMetric, Format, Recipe};
use serde::Serialize;

use self::companions::Companions;
use self::destination::Destination;
use self::output::Layout;
use self::plan::Plan;
use crate::anatomy::experts;
use crate::error::{Attempt, refuse};
use crate::read::{CONFIG, Source};
use crate::scheme::{SCHEMES, Scheme};
use crate::{Distortion, Layer, Progress, Reason, Result};

/// How to convert. Start from [`Options::new`] and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// NVFP4, MXFP8 or MXFP4.
    pub format: Format,
    /// More modules to leave as they are: parts of names, globs or `re:` patterns.
    pub ignore: Vec<String>,
    /// NVFP4: try two scales for each block, and keep the one with the smaller squared error.
    pub four_over_six: bool,
    /// Replace the destination if it exists.
    pub force: bool,
    /// Plan, and write nothing.
    pub dry_run: bool,
}

impl Options {
    /// The defaults for `format`.
    pub fn new(format: Format) -> Self {
        Self { format, ignore: Vec::new(), four_over_six: false, force: false, dry_run: false }
    }

    fn scheme_and_recipe(&self) -> Result<(&'static Scheme, Recipe)> {
        let Some(scheme) = SCHEMES.iter().find(|scheme| scheme.format == self.format) else {
            refuse!("the format is {}: a checkpoint holds nvfp4, mxfp8 or mxfp4", self.format);
        };
        let mut recipe = Recipe::new(self.format);
        if self.four_over_six {
            recipe.four_over_six = Some(ErrorMetric::Mse);
            recipe.check_storage().map_err(mxcast::Error::from)?;
            // The lower bound leaves the largest blocks room for their second scale.
            recipe.scale_bound = Some(256);
        }
        Ok((scheme, recipe))
    }
}

/// What a conversion did, or would do.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// The format's name.
    pub format: &'static str,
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
    /// The modules that stay as they are.
    pub skipped: Vec<Skipped>,
    /// The files that were copied beside the weights.
    pub copied: Vec<String>,
    /// The source's other files and folders.
    pub not_copied: Vec<String>,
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
    pub reason: Reason,
}

/// Converts the model in the folder `source`. `destination` appears whole or not at all.
pub fn convert(
    source: &Path,
    destination: &Path,
    options: &Options,
    progress: Progress,
) -> Result<Summary> {
    let (scheme, recipe) = options.scheme_and_recipe()?;
    let source = Source::open(source)?;
    let companions = Companions::find(&source.model)?;
    let destination = Destination::new(destination, &source.model, &companions, options.force)?;
    let plan = Plan::new(&source, scheme, &options.ignore)?;
    let layout = Layout::new(&plan)?;
    let mut quantized: Vec<_> = plan.linears().map(plan::Linear::layer).collect();

    if !options.dry_run {
        let staging = destination.stage()?;
        companions.copy_to(staging.folder())?;
        let output = layout.create(staging.folder())?;
        let errors = execute::run(&plan, &recipe, &output, progress)?;
        quantized.iter_mut().zip(errors).for_each(|(layer, error)| layer.error = Some(error));
        output.finish()?;
        // No loader takes a folder without a config, so it comes last.
        let quantization = scheme.quantization_config(&ignore::list(&source.model, &plan));
        let path = staging.folder().join(CONFIG);
        fs::write(&path, source.model.config.text_with(quantization)).or_cannot("write", &path)?;
        staging.publish()?;
    }
    quantized.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    Ok(Summary {
        format: scheme.format.name(),
        dry_run: options.dry_run,
        source_bytes: source.model.size(),
        output_bytes: layout.size(),
        error: quantized.iter().map(|layer| layer.error).sum(),
        warnings: warnings(&source, &plan, &quantized),
        quantized,
        skipped: plan.skipped,
        copied: companions.copied,
        not_copied: companions.not_copied,
    })
}

fn warnings(source: &Source, plan: &Plan, quantized: &[Layer]) -> Vec<String> {
    let Scheme { format, error_limit, .. } = *plan.scheme;
    let unused = |pattern| format!("--ignore {pattern:?} matches no module");
    let mut warnings: Vec<_> = plan.unused_patterns.iter().map(unused).collect();
    let has_experts = quantized.iter().any(|layer| experts::bank_of(&layer.name).is_some());
    if has_experts && source.model.config.model_types().any(|name| name == "gpt_oss") {
        warnings.push(
            "transformers misreads gpt-oss checkpoints with one tensor per expert, and runs random \
             experts: load this one in a serving engine, or pass --ignore experts"
                .to_owned(),
        );
    } else if has_experts && format != Format::Mxfp4 {
        warnings.push(format!(
            "transformers misreads or refuses most mixture-of-experts checkpoints in {format}, \
             whoever wrote them: load this one in a serving engine, or convert to mxfp4"
        ));
    }
    for Layer { name, error, .. } in quantized {
        if let Some(error) = error.filter(|error| error.exceeds(error_limit)) {
            let percent = 100.0 * error.relative();
            warnings
                .push(format!("{name} has an error of {percent:.0}%: consider --ignore {name}"));
        }
    }
    warnings
}

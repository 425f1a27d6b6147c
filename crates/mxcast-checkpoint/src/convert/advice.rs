//! What the user should know before serving a checkpoint.
//!
//! A loader is called good only where `loaders.json` says so, and `make test-loaders` runs every
//! entry of that file.

use mxcast::Format;
use mxcast_layers::{Hints, Reason, bank_of, is_held_as_floats, leaf};
use serde::{Deserialize, Serialize};

use super::plan::{Plan, Step};
use crate::Layer;
use crate::anatomy::experts::{Stack, loaders_bank};
use crate::anatomy::is_router;
use crate::read::Source;
use crate::scheme::{Layout, Scheme};

/// The share of a model's weights that may stay by default before the user is warned.
const LARGE_SHARE: f64 = 0.25;

/// What is known of one loader and this kind of checkpoint.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Advice {
    /// The loader, with its version if it was tested.
    pub loader: String,
    /// Whether it loads the checkpoint.
    pub status: Status,
    /// How it fails, and what else it does. Each note continues a sentence about the loader.
    pub notes: Vec<String>,
}

/// Whether a loader computes the right model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    /// A small model of the same type was converted in the same way, and loaded right.
    Loads,
    /// It is known to refuse or misread such a checkpoint.
    Fails,
    /// Nothing is known.
    Untested,
}

/// An entry of `loaders.json`.
#[derive(Deserialize)]
struct Trial {
    loader: String,
    layout: String,
    formats: Vec<String>,
    model_types: Vec<String>,
    experts: bool,
    #[serde(default)]
    activations: bool,
    fault: Option<String>,
}

pub fn loaders(source: &Source, plan: &Plan, hints: &Hints) -> Vec<Advice> {
    let Some(scheme) = plan.scheme else { return Vec::new() };
    let trials: Vec<Trial> =
        serde_json::from_str(include_str!("../../loaders.json")).expect("the table is valid");
    let has_experts = source.tensors.iter().any(|tensor| {
        let name = &tensor.name;
        bank_of(name).is_some()
            || Stack::of(tensor).is_some()
            || loaders_bank(name, &tensor.shape).is_some()
    });
    // The trials leave it to the defaults which experts are quantized.
    let ignores_experts = plan.survey.skipped.iter().any(|(name, reason)| {
        matches!(reason, Reason::Ignored | Reason::Unaligned)
            && (name.ends_with(".experts") || bank_of(name).is_some())
    });
    let model_type = source.model.config.model_type();
    let applies = |trial: &&Trial| {
        (&*trial.layout, trial.experts) == (scheme.layout.name(), has_experts)
            && trial.formats.iter().any(|format| format == scheme.format.name())
            && trial.model_types.iter().any(|own| Some(&**own) == model_type)
            // A loader that misreads the weights does so whatever becomes of the activations.
            && (trial.activations == plan.activations || (trial.fault.is_some() && plan.activations))
            && !ignores_experts
            && !plan.overrides_defaults
            && plan.survey.recognised
    };
    let advise = |loader: &str| {
        let trial = trials.iter().filter(applies).find(|trial| trial.loader.starts_with(loader));
        let mut advice = match trial {
            Some(Trial { loader, fault, .. }) => Advice {
                loader: loader.clone(),
                status: if fault.is_some() { Status::Fails } else { Status::Loads },
                notes: fault.iter().cloned().collect(),
            },
            None => {
                Advice { loader: loader.to_owned(), status: Status::Untested, notes: Vec::new() }
            }
        };
        for (fails, note) in hazards(loader, scheme, plan, hints) {
            if fails && advice.status == Status::Untested {
                advice.status = Status::Fails;
                advice.notes.push(note.to_owned());
            } else if !fails && advice.status != Status::Fails {
                advice.notes.push(note.to_owned());
            }
        }
        advice
    };
    let others = (scheme.layout == Layout::ModelOpt).then_some("TensorRT-LLM");
    ["vLLM", "transformers", "SGLang"].into_iter().chain(others).map(advise).collect()
}

/// What a loader does with every checkpoint of a kind, and whether that is a failure.
fn hazards(loader: &str, scheme: Scheme, plan: &Plan, hints: &Hints) -> Vec<(bool, &'static str)> {
    use Format::{Mxfp4, Mxfp8, Nvfp4};
    let Scheme { layout, format } = scheme;
    let (experts, weights_only) = (plan.quantizes_experts(), !plan.activations);
    let (usual, modelopt) = (layout == Layout::CompressedTensors, layout == Layout::ModelOpt);
    let split_gpt_oss = experts && layout != Layout::GptOss && hints.is_any(&["gpt_oss"]);
    #[rustfmt::skip]
    let all = [
        (loader, split_gpt_oss, true, "cannot load gpt-oss with one tensor for each expert"),
        ("vLLM", modelopt && format == Mxfp4, true, "does not read ModelOpt's MXFP4"),
        ("vLLM", layout != Layout::GptOss && format != Nvfp4 && weights_only, false,
            "quantizes the activations too on Blackwell GPUs, whatever the config says (by its source)"),
        ("transformers", modelopt, true, "does not read the ModelOpt layout"),
        ("transformers", usual && experts && format != Mxfp4, true,
            "misreads or refuses most mixtures of experts in this format"),
        ("transformers", usual, false,
            "widens all weights at the first forward pass; mxcast.torch.load_model keeps them packed"),
        ("SGLang", modelopt && format == Mxfp4, true, "does not read ModelOpt's MXFP4 (by its source)"),
        ("SGLang", usual && format == Mxfp8 && weights_only, true,
            "takes MXFP8 only with quantized activations, which --activations declares (by its source)"),
        ("SGLang", usual && format != Mxfp8 && hints.is_any(&["llama4"]), true,
            "does not permute Llama 4's q and k in FP4, and computes wrong values (by its source)"),
        ("SGLang", usual && experts && format == Mxfp4, hints.is_any(&["qwen3_moe"]),
            "leaves the experts at zero in this format for Qwen3-MoE, and may for others (by its source)"),
    ];
    let own = all.into_iter().filter(|&(name, applies, ..)| name == loader && applies);
    own.map(|(_, _, fails, note)| (fails, note)).collect()
}

/// Warnings about the loaders that are tested and fail. That transformers does not read the
/// ModelOpt layout surprises nobody who chose it.
pub fn about_the_loaders(loaders: &[Advice], plan: &Plan) -> Vec<String> {
    let is_modelopt = plan.scheme.is_some_and(|scheme| scheme.layout == Layout::ModelOpt);
    let matters = |loader: &str| {
        loader.starts_with("vLLM") || (loader.starts_with("transformers") && !is_modelopt)
    };
    let failing = loaders.iter().filter(|own| own.status == Status::Fails && matters(&own.loader));
    failing.map(|Advice { loader, notes, .. }| format!("{loader} {}", notes.join("; "))).collect()
}

/// Warnings about what is quantized and what is not.
pub fn about_the_plan(source: &Source, plan: &Plan) -> Vec<String> {
    let mut warnings = Vec::new();
    if plan.scheme.is_none() {
        if plan.steps.iter().all(|step| matches!(step, Step::Copy(_))) {
            warnings
                .push("the source is not quantized, so its tensors keep their types".to_owned());
        }
        return warnings;
    }
    let skipped = &plan.survey.skipped;
    if !plan.survey.recognised {
        warnings.push(
            "no projection of a main stack of layers was recognised that can be quantized, so every \
             linear layer that is not known to be special is: read the list that --dry-run prints"
                .to_owned(),
        );
    }
    let modules = || plan.linears().map(|linear| &*linear.module);
    for (name, why) in [
        (modules().filter(|name| is_router(name)).min(), "loaders do not read a quantized router"),
        (modules().filter(|name| is_held_as_floats(name)).min(), "engines hold it as floats"),
    ] {
        warnings.extend(name.map(|name| {
            format!(
                "--include selects {name}, but {why}, and `mxcast check` will fault it: narrow \
                 the pattern, or add --ignore"
            )
        }));
    }
    let (fp4, others): (Vec<_>, Vec<_>) =
        plan.linears().partition(|linear| linear.weight.fp4_format().is_some());
    if let Some(name) = others.iter().map(|linear| &linear.module).min().filter(|_| !fp4.is_empty())
    {
        warnings.push(format!(
            "{} layers that the source kept out of FP4 are quantized, such as {name}: pass --ignore \
             to keep them",
            others.len()
        ));
    }
    let (mut total, mut staying, mut largest) = (0, 0, None);
    for tensor in &source.tensors {
        let stack = Stack::of(tensor);
        let name =
            stack.as_ref().map(|stack| stack.bank).or(tensor.module()).unwrap_or(&tensor.name);
        let len = tensor.values.map_or(0, |values| values.len());
        match skipped.get(name) {
            // These stay in every checkpoint, or by the user's wish.
            Some(Reason::Embedding | Reason::Head | Reason::Norm | Reason::Ignored) => continue,
            Some(Reason::Sibling) | None => {}
            Some(reason) => {
                (staying, largest) = (staying + len, largest.max(Some((len, name, reason))))
            }
        }
        total += len;
    }
    let is_unloadable = |&(name, &reason): &(&String, &Reason)| {
        reason == Reason::Unloadable && name.contains(".experts")
    };
    for (name, why) in [
        (plan.survey.unknown_stack, "they are stacked in a form that is not known"),
        (
            skipped.iter().find(is_unloadable).map(|(name, _)| &**name),
            "engines load them only as floats, or with --format mxfp4",
        ),
    ] {
        warnings.extend(
            name.map(|name| format!("the experts, such as {name}, were not quantized: {why}")),
        );
    }
    let is_own_layout = plan.scheme.is_some_and(|scheme| scheme.layout == Layout::GptOss);
    if let Some((_, name, reason)) = largest
        && staying as f64 > LARGE_SHARE * total as f64
        && !is_own_layout
    {
        let percent = 100.0 * staying as f64 / total as f64;
        warnings.push(format!(
            "{percent:.0}% of the weights besides the embeddings and the head stay unquantized, \
             such as {name} ({reason}); --include overrides the default for a linear layer"
        ));
    }
    let is_replaced = |name: &str| plan.activations && leaf(name).starts_with("input_");
    let mut dropped = source.dropped.iter().map(|tensor| &tensor.name);
    if let Some(name) = dropped.find(|name| name.ends_with("_scale") && !is_replaced(name)) {
        let what = if plan.activations { "weights and their inputs" } else { "weights" };
        warnings.push(format!("only {what} are quantized, so scales such as {name} were left out"));
    }
    warnings
}

/// Warnings about layers whose values are not what they should be.
pub fn about_the_values(scheme: Scheme, layers: &[Layer]) -> Vec<String> {
    let errors = || layers.iter().filter_map(|layer| Some((&layer.name, layer.error?)));
    let large =
        errors().filter(|(_, error)| error.exceeds(scheme.error_limit())).map(|(name, error)| {
            format!(
                "{name} has an error of {:.0}%: consider --ignore {name}",
                100.0 * error.relative()
            )
        });
    let any_has_values = errors().any(|(_, error)| !error.original_is_zero());
    let zeros = errors().filter(|(_, error)| any_has_values && error.original_is_zero());
    let zeros = zeros
        .map(|(name, _)| format!("{name} is all zeros in the source: was its download finished?"));
    large.chain(zeros).collect()
}

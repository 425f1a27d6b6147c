//! Decides what becomes of each tensor.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use mxcast::Format;
use mxcast_core::Float;
use mxcast_layers::{Hints, Module, Reason, Roles, bank_of, sharing_a_scale};

use super::inputs::{self, Calibrated};
use super::survey::{Brief, Choice, Survey};
use super::{Options, restack};
use crate::anatomy::experts::{Slice, Stack};
use crate::anatomy::{head, is_gpt_oss};
use crate::error::refuse;
use crate::read::{Calibration, Source, Stored, Tensor, Weight};
use crate::scheme::{GlobalScale, Layout, Scheme};
use crate::{Layer, Result};

#[derive(Default)]
pub struct Plan<'a> {
    /// Independent of each other. The largest come first, so that threads finish together.
    pub steps: Vec<Step<'a>>,
    /// `None` for a plain model.
    pub scheme: Option<Scheme>,
    /// Whether the inputs of the quantized layers are quantized too, in the same format.
    pub activations: bool,
    /// What stays. Its quantized layers have moved into the steps.
    pub survey: Survey<'a>,
    /// Whether `--include` has matched a layer.
    pub overrides_defaults: bool,
    /// What the user should know about `--ignore`, `--include` and the calibration.
    pub warnings: Vec<String>,
}

pub enum Step<'a> {
    /// Keep a tensor's bytes.
    Copy(&'a Stored),
    /// Store values as plain floats: quantized weights that do not stay so, or one expert's slice.
    Rewrite { name: String, shape: Vec<usize>, float: Float, weight: Weight<'a> },
    /// Join matrices of one shape into a stack in bf16, with `across` of them side by side.
    Stack { name: String, shape: [usize; 3], across: usize, weights: Vec<Weight<'a>> },
    /// Quantize layers that share a global scale.
    Cast(Scheme, Vec<Linear<'a>>),
}

#[derive(Clone)]
pub struct Linear<'a> {
    pub module: String,
    pub weight: Weight<'a>,
    /// The tensor that holds the weight, alone or among others.
    pub tensor: &'a Tensor<'a>,
    /// Whether it is written as a stack of experts.
    pub is_stacked: bool,
    pub calibrated: Option<Calibrated<'a>>,
    /// The global scale of its input, if that is NVFP4.
    pub input_scale: Option<GlobalScale>,
}

impl Linear<'_> {
    pub fn shape(&self) -> Vec<usize> {
        self.is_stacked.then_some(self.weight.count).into_iter().chain(self.weight.shape).collect()
    }

    pub fn layer(&self) -> Layer {
        Layer { name: self.module.clone(), shape: self.shape(), error: None }
    }
}

impl<'a> Step<'a> {
    fn keep(tensor: &Tensor<'a>) -> Self {
        match tensor.values {
            Some(weight) if tensor.is_quantized() => {
                let (name, shape) = (tensor.name.clone(), tensor.shape.clone());
                Self::Rewrite { name, shape, float: Float::BF16, weight }
            }
            _ => Self::Copy(tensor.stored),
        }
    }

    fn slice(Slice { module, weight }: Slice<'a>, is_bias: bool) -> Self {
        let float = weight.tensor.float().unwrap_or(Float::BF16);
        let (part, rank) = if is_bias { (".bias", 1) } else { (".weight", 2) };
        Self::Rewrite { name: module + part, shape: weight.shape[..rank].to_vec(), float, weight }
    }

    /// The size in the source of what the step reads.
    pub fn source_bytes(&self) -> usize {
        let size = |weight: &Weight| weight.stored_bytes(weight.len());
        match self {
            Self::Copy(tensor) => tensor.bytes,
            Self::Rewrite { weight, .. } => size(weight),
            Self::Stack { weights, .. } => weights.iter().map(size).sum(),
            Self::Cast(_, linears) => linears.iter().map(|linear| size(&linear.weight)).sum(),
        }
    }
}

impl<'a> Plan<'a> {
    pub fn new(
        source: &'a Source<'a>,
        hints: &Hints,
        calibration: Option<&'a Calibration>,
        options: &Options,
    ) -> Result<Self> {
        let mut plan = Self::default();
        if let Some(format) = options.format {
            let (ignore, include) = (Choice::new(&options.ignore)?, Choice::new(&options.include)?);
            let mut brief = Brief { source, hints, ignore, include };
            brief.ignore.matches([head(hints)].iter())?;
            let (scheme, survey) = choose(&mut brief, Scheme { layout: options.layout, format })?;
            let ignores =
                brief.ignore.unused().map(|text| format!("--ignore {text:?} matches no module"));
            let includes = brief.include.unused();
            let includes = includes
                .map(|text| format!("--include {text:?} matches no layer that can be quantized"));
            plan.warnings = ignores.chain(includes).collect();
            plan.overrides_defaults = brief.include.unused().count() < options.include.len();
            (plan.scheme, plan.survey) = (Some(scheme), survey);
            plan.cast(scheme, hints);
            if let Some(calibration) = calibration {
                inputs::calibrate(&mut plan, calibration)?;
            }
            if options.activations {
                plan.quantize_activations(scheme, source, calibration.is_some())?;
            }
        }
        plan.keep_the_rest(source, hints)?;
        plan.steps.sort_by_cached_key(|step| Reverse(step.source_bytes()));
        Ok(plan)
    }

    /// Adds a step for each group of layers that share a global scale, if the format has one.
    fn cast(&mut self, scheme: Scheme, hints: &Hints) {
        let linears = std::mem::take(&mut self.survey.quantized);
        let modules = linears.iter().map(|l| Module { name: &l.module, shape: &l.weight.shape });
        let groups = sharing_a_scale(&modules.collect::<Vec<_>>(), hints);
        let members = |group: Vec<usize>| group.into_iter().map(|i| linears[i].clone()).collect();
        self.steps.extend(groups.into_iter().map(|group| Step::Cast(scheme, members(group))));
    }

    fn quantize_activations(
        &mut self,
        scheme: Scheme,
        source: &Source,
        is_calibrated: bool,
    ) -> Result<()> {
        if scheme.layout == Layout::GptOss {
            refuse!("gpt-oss in mxfp4 has a layout of its own, which cannot declare --activations");
        }
        self.activations = true;
        if scheme.has_global_scale() { inputs::scale(self, source, is_calibrated) } else { Ok(()) }
    }

    /// Adds a step for each tensor that is not quantized.
    fn keep_the_rest(&mut self, source: &'a Source<'a>, hints: &Hints) -> Result<()> {
        let (stacks, mut taken) = match self.scheme {
            None => restack::steps(source, hints),
            Some(_) => Default::default(),
        };
        self.steps.extend(stacks);
        taken.extend(self.linears().map(|linear| &*linear.tensor.name));
        let split = self.linears().filter(|linear| !linear.is_stacked);
        let split_banks: HashSet<_> =
            split.filter_map(|l| Some(Stack::of(l.tensor)?.bank)).collect();
        // In a quantized Llama 4, loaders expect every expert on its own, even one that stays.
        let splits_all = self.scheme.is_some() && hints.is_any(&["llama4"]);
        for tensor in source.tensors.iter().filter(|tensor| !taken.contains(&*tensor.name)) {
            let slices = match Stack::of(tensor) {
                Some(stack) if split_banks.contains(stack.bank) => {
                    Some((stack.split(source, hints)?, stack))
                }
                Some(stack) if splits_all => stack.split(source, hints).ok().zip(Some(stack)),
                _ => None,
            };
            match slices {
                Some((slices, Stack { is_bias, .. })) => {
                    self.steps.extend(slices.into_iter().map(|slice| Step::slice(slice, is_bias)));
                }
                None => self.steps.push(Step::keep(tensor)),
            }
        }
        Ok(())
    }

    /// The layers to quantize, in the order of the steps.
    pub fn linears(&self) -> impl Iterator<Item = &Linear<'a>> {
        self.steps.iter().flat_map(|step| match step {
            Step::Cast(_, linears) => &linears[..],
            _ => &[],
        })
    }

    pub fn quantizes_experts(&self) -> bool {
        self.linears().any(|linear| linear.is_stacked || bank_of(&linear.module).is_some())
    }
}

/// Settles the layout, and the layers to quantize in it.
fn choose<'a>(brief: &mut Brief<'a, '_>, scheme: Scheme) -> Result<(Scheme, Survey<'a>)> {
    let is_gpt_oss = is_gpt_oss(brief.hints);
    if is_gpt_oss && scheme.format == Format::Mxfp4 {
        let own = Scheme { layout: Layout::GptOss, ..scheme };
        let survey = Survey::new(brief, own, Roles::of)?;
        // Engines expect the experts of every layer to be quantized in this layout.
        if survey.kept_banks.is_empty() && !survey.quantized.is_empty() {
            return Ok((own, survey));
        }
    }
    let mut survey = Survey::new(brief, scheme, Roles::of)?;
    if survey.quantized.is_empty() {
        let wider = Survey::new(brief, scheme, Roles::by_exclusion)?;
        if wider.quantized.is_empty() {
            return nothing_to_quantize(brief.source, scheme, &survey);
        }
        survey = wider;
    }
    let mut stacks = brief.source.tensors.iter().filter_map(Stack::of);
    let grows = |stack: Stack| {
        let is_fp4 = stack.tensor.values.and_then(|v| v.encoding).is_some_and(|e| e.is_packed);
        is_fp4 && survey.kept_banks.contains(stack.bank)
    };
    if is_gpt_oss && stacks.any(grows) {
        refuse!(
            "{} would grow: engines load gpt-oss's experts only as floats or, all of them, in the \
             MXFP4 that they already have. Serve it as it is, or pass --format bf16 for a plain model",
            brief.source.model.folder.display()
        );
    }
    Ok((scheme, survey))
}

fn nothing_to_quantize<T>(source: &Source, scheme: Scheme, survey: &Survey) -> Result<T> {
    let mut counts = BTreeMap::new();
    for (name, reason) in &survey.skipped {
        counts.entry(reason).or_insert((0, name)).0 += 1;
    }
    let phrase = |(reason, (count, name))| format!("{reason}: {count}, such as {name}");
    let reasons: Vec<_> = counts.into_iter().map(phrase).collect();
    let state = match reasons.is_empty() {
        true => "no tensor is a module's weight".to_owned(),
        false => format!("each module stays ({})", reasons.join("; ")),
    };
    let stays_as = |reason| survey.skipped.values().any(|&own| own == reason);
    let mut rules = String::new();
    if stays_as(Reason::Unaligned) {
        let (format, block) = (scheme.format, scheme.format.block_size());
        rules +=
            &format!(". {format} needs linear layers whose input size is a multiple of {block}");
    }
    if stays_as(Reason::Unloadable) {
        rules += ". Engines load gpt-oss's experts only as floats or, all of them, with --format \
                  mxfp4; --include experts quantizes them regardless";
    }
    refuse!("nothing in {} can be quantized: {state}{rules}", source.model.folder.display())
}

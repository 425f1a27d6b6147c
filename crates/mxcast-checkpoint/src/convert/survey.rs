//! Divides a model's modules into those that are quantized and those that stay.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use mxcast_layers::{Hints, Module, Reason, Roles, bank_of, fused, not_linear};

use super::plan::Linear;
use crate::Result;
use crate::anatomy::experts::{Slice, Stack, loaders_bank};
use crate::anatomy::is_gpt_oss;
use crate::pattern::Pattern;
use crate::read::{Source, Tensor, Weight};
use crate::scheme::{Layout, Scheme};

/// The patterns of `--ignore` or `--include`, each with whether it has had an effect.
pub struct Choice(Vec<(Pattern, bool)>);

impl Choice {
    pub fn new(texts: &[String]) -> Result<Self> {
        texts.iter().map(|text| Ok((Pattern::new(text)?, false))).collect::<Result<_>>().map(Self)
    }

    pub fn matches(&mut self, names: impl Iterator<Item = impl AsRef<str>>) -> Result<bool> {
        let mut any = false;
        for name in names.take(if self.0.is_empty() { 0 } else { usize::MAX }) {
            for (pattern, used) in &mut self.0 {
                let matches = pattern.matches(name.as_ref())?;
                (*used, any) = (*used | matches, any | matches);
            }
        }
        Ok(any)
    }

    pub fn unused(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter(|(_, used)| !used).map(|(pattern, _)| &*pattern.text)
    }
}

/// What the survey works from.
pub struct Brief<'a, 'b> {
    pub source: &'a Source<'a>,
    pub hints: &'b Hints,
    pub ignore: Choice,
    pub include: Choice,
}

#[derive(Default)]
pub struct Survey<'a> {
    pub quantized: Vec<Linear<'a>>,
    pub skipped: BTreeMap<String, Reason>,
    /// The modules that stay, of those that a loader might take for linear layers.
    pub kept: BTreeSet<String>,
    /// The banks of stacked experts that stay, as loaders call them.
    pub kept_banks: BTreeSet<String>,
    /// The first tensor that stacks experts in a form that is not known.
    pub unknown_stack: Option<&'a str>,
    /// Whether the rule recognised the model's structure.
    pub recognised: bool,
}

/// A module's weight, or a stack of experts, under the name and shape that the rule judges.
struct Entry<'a> {
    tensor: &'a Tensor<'a>,
    stack: Option<Stack<'a>>,
    name: String,
    shape: &'a [usize],
}

impl Entry<'_> {
    /// Every name by which a user may select it.
    fn names(&self) -> impl Iterator<Item = String> {
        let own = self.stack.as_ref().map_or(&*self.name, |stack| stack.bank);
        let slices = self.stack.iter().flat_map(Stack::modules);
        [own.to_owned(), self.tensor.name.clone()].into_iter().chain(slices)
    }
}

impl<'a> Survey<'a> {
    pub fn new(
        brief: &mut Brief<'a, '_>,
        scheme: Scheme,
        rule: fn(&[Module], &Hints) -> Roles,
    ) -> Result<Self> {
        let mut survey = Self::default();
        let entries = survey.entries(brief.source);
        let modules = entries.iter().map(|entry| Module { name: &entry.name, shape: entry.shape });
        let Roles { reasons, recognised } = rule(&modules.collect::<Vec<_>>(), brief.hints);
        survey.recognised = recognised;
        for (entry, default) in entries.iter().zip(reasons) {
            let reason = match judge(entry, default, brief, scheme)? {
                None => survey.add(entry, brief, scheme)?,
                reason => reason,
            };
            if let Some(reason) = reason {
                survey.skip(entry.tensor, reason);
            }
        }
        survey.keep_fused_layers_whole(brief.hints);
        Ok(survey)
    }

    /// Lists what the rule is to judge, and records the matrices that are neither.
    fn entries(&mut self, source: &'a Source<'a>) -> Vec<Entry<'a>> {
        let mut entries = Vec::new();
        for tensor in &source.tensors {
            let shape = &tensor.shape[..];
            if let Some(stack) = Stack::of(tensor) {
                let name = format!("{}.0.{}", stack.bank, stack.projection);
                let entry = Entry { tensor, name, shape: &shape[1..], stack: Some(stack) };
                entries.extend((shape.len() == 3).then_some(entry));
            } else if let Some(bank) = loaders_bank(&tensor.name, shape) {
                self.kept_banks.insert(bank);
                self.unknown_stack.get_or_insert(&tensor.name);
                self.skip(tensor, tensor.module().map_or(Reason::Parameter, |_| Reason::NotLinear));
            } else if let Some(module) = tensor.module() {
                entries.push(Entry { tensor, stack: None, name: module.to_owned(), shape });
            } else if shape.iter().filter(|&&size| size > 1).count() > 1 {
                self.skip(tensor, Reason::Parameter);
            }
        }
        entries
    }

    /// Adds an entry's layers to those that are quantized, or says why they cannot be.
    fn add(&mut self, entry: &Entry<'a>, brief: &Brief, scheme: Scheme) -> Result<Option<Reason>> {
        let Entry { tensor, .. } = *entry;
        let whole = |module: &str, weight| vec![Slice { module: module.to_owned(), weight }];
        let slices = match (&entry.stack, tensor.values) {
            (Some(stack), _) if self.skipped.contains_key(stack.bank) => return Ok(None),
            (Some(stack), _) if scheme.layout == Layout::GptOss => {
                let name = format!("{}.{}", stack.bank, stack.projection);
                whole(&name, stack.as_linear(brief.source, brief.hints)?)
            }
            (Some(stack), _) => stack.split(brief.source, brief.hints)?,
            (None, Some(weight)) => whole(&entry.name, weight),
            (None, None) => return Ok(Some(Reason::NotLinear)),
        };
        let is_aligned = |weight: &Weight| {
            weight.len() > 0 && weight.shape[1].is_multiple_of(scheme.format.block_size())
        };
        if !slices.iter().all(|slice| is_aligned(&slice.weight)) {
            return Ok(Some(Reason::Unaligned));
        }
        let is_stacked = scheme.layout == Layout::GptOss;
        let linear = |Slice { module, weight }| Linear {
            module,
            weight,
            tensor,
            is_stacked,
            calibrated: None,
            input_scale: None,
        };
        self.quantized.extend(slices.into_iter().map(linear));
        Ok(None)
    }

    fn skip(&mut self, tensor: &Tensor, reason: Reason) {
        let name = if let Some(stack) = Stack::of(tensor) {
            self.kept_banks.insert(stack.bank.to_owned());
            stack.bank
        } else if let Some(module) = tensor.module() {
            self.kept.extend((tensor.shape.len() > 1).then(|| module.to_owned()));
            module
        } else {
            &tensor.name
        };
        self.skipped.entry(name.to_owned()).or_insert(reason);
    }

    /// An engine loads fused layers as one, and all experts of a bank too, so if one of them
    /// stays, they all do.
    fn keep_fused_layers_whole(&mut self, hints: &Hints) {
        let modules = self.quantized.iter().map(|linear| &*linear.module);
        let names: Vec<_> = modules.chain(self.kept.iter().map(String::as_str)).collect();
        let is_projection =
            |name: &&String| !matches!(self.skipped[*name], Reason::Norm | Reason::NotLinear);
        let banks = self.kept.iter().filter(is_projection).filter_map(|module| bank_of(module));
        let banks: HashSet<_> = banks.chain(self.kept_banks.iter().map(String::as_str)).collect();
        let stays = |&index: &usize| {
            let Some(linear) = self.quantized.get(index) else { return true };
            let bank = Stack::of(linear.tensor).map(|stack| stack.bank).or(bank_of(&linear.module));
            bank.is_some_and(|bank| banks.contains(bank))
        };
        let staying = fused(&names, hints).into_iter().filter(|group| group.iter().any(stays));
        let staying: HashSet<_> = staying.flatten().collect();
        for (index, linear) in std::mem::take(&mut self.quantized).into_iter().enumerate() {
            match staying.contains(&index) {
                true => self.skip(linear.tensor, Reason::Sibling),
                false => self.quantized.push(linear),
            }
        }
    }
}

/// Why an entry stays, once the layout and the user have had their say on the rule's `default`.
fn judge(
    entry: &Entry,
    default: Option<Reason>,
    brief: &mut Brief,
    scheme: Scheme,
) -> Result<Option<Reason>> {
    use Reason::{Ignored, Unloadable};

    let is_ignored = brief.ignore.matches(entry.names())?;
    let is_expert = entry.stack.is_some() || bank_of(&entry.name).is_some();
    let default = match scheme.layout {
        Layout::GptOss if entry.stack.is_none() => return Ok(default.or(Some(Unloadable))),
        Layout::GptOss => default,
        _ => default.or((is_expert && is_gpt_oss(brief.hints)).then_some(Unloadable)),
    };
    // Only a linear layer can be included, whatever else is said of it.
    let module = Module { name: &entry.name, shape: entry.shape };
    let is_included =
        not_linear(&module, brief.hints).is_none() && brief.include.matches(entry.names())?;
    Ok(default.filter(|_| !is_included).or(is_ignored.then_some(Ignored)))
}

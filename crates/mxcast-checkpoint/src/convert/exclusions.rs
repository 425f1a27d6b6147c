//! Describes the modules that stay in a few patterns. A loader expects every other linear layer
//! to be quantized.
//!
//! Loaders move modules under other parents and rename them, so each module gets the loosest
//! pattern that takes in no quantized one: one part of its name if that will do, else its layer,
//! else a part within its layer.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use aho_corasick::AhoCorasick;
use fancy_regex::escape;
use mxcast_layers::{
    Hints, Place, Reason, bank_of, fused, is_block, is_number, leaf, special_part,
};

use super::plan::Plan;
use crate::anatomy::head;
use crate::anatomy::renaming::{TOWERS, aliases};
use crate::pattern::{Selection, within_name};
use crate::scheme::Layout;
use crate::{Error, Result};

/// Loaders try every pattern on every module. Past this many, plain names serve them better.
const MAX_PATTERNS: usize = 256;

/// Parts that a loader may add to the name of any module, and that so tell nothing.
#[rustfmt::skip]
const COMMON: &[&str] = &[
    "", "model", "language_model", "text_model", "transformer", "backbone", "encoder", "decoder",
    "layers", "layer", "blocks", "h", "mlp", "self_attn", "attention", "attn", "linear", "proj",
    "dense", "output",
];

/// Some modules, with everything below them.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Cover<'a> {
    /// The module with this name, alone.
    Name(&'a str),
    /// The module with this name.
    Subtree(&'a str),
    /// Those with these parts in their names, under any parent.
    Parts(&'a str),
    /// Those in certain layers of a stack whose name has this ending.
    Layers(&'a str, Within<'a>),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Within<'a> {
    Everything,
    Part(&'a str),
    Path(&'a str),
}

/// Each cover, with its layers if it has any.
type Covers<'a> = BTreeMap<Cover<'a>, BTreeSet<usize>>;

/// The entries of the config's list, in the syntax of `layout`.
pub fn list(plan: &Plan, hints: &Hints, layout: Layout) -> Result<Vec<String>> {
    let (kept, quantized) = names(plan, hints);
    let banks = &plan.survey.kept_banks;
    let exact = |name| if banks.contains(name) { Cover::Subtree(name) } else { Cover::Name(name) };
    let taken = Taken::by(&quantized);
    let mut covers = Covers::new();
    for name in &kept {
        let module = bank_of(name).unwrap_or(name);
        let (cover, layer) = taken.loosest_cover(module, |_| true).unwrap_or((exact(name), None));
        covers.entry(cover).or_default().extend(layer);
        // Loaders rename blocks too, `block_sparse_moe` to `mlp` for one, so those cannot be all.
        match taken.loosest_cover(module, |part| part == "experts" || !is_block(part)) {
            None | Some((Cover::Layers(_, Within::Path(_)), _)) => {}
            Some((cover, layer)) => covers.entry(cover).or_default().extend(layer),
        }
    }
    // Tools that read the list without patterns look for the head.
    covers.extend(kept.get("lm_head").map(|name| (Cover::Name(name), BTreeSet::new())));
    let render = |covers: &Covers| match layout {
        Layout::ModelOpt => globs(covers, &kept, &quantized),
        _ => Ok(covers.iter().map(|(cover, layers)| expression(cover, layers)).collect()),
    };
    if covers.len() <= MAX_PATTERNS {
        let mut entries = render(&covers)?;
        let selection = match layout {
            Layout::ModelOpt => Selection::of_globs(&entries)?,
            _ => Selection::new(&entries)?,
        };
        // Odd names can defeat the search above, so its result is tried.
        let mut is_right = true;
        for name in kept.iter().map(String::as_str).chain(plan.linears().map(|l| &*l.module)) {
            is_right = is_right && selection.selects(name)? == kept.contains(name);
        }
        if is_right {
            if layout == Layout::ModelOpt {
                entries.extend(fused_members(plan, hints, &selection, &quantized)?);
            }
            return Ok(entries);
        }
    }
    render(&kept.iter().map(|name| (exact(name), BTreeSet::new())).collect())
}

/// Every name that a loader may have for a module that stays, then for one that is quantized.
fn names(plan: &Plan, hints: &Hints) -> (BTreeSet<String>, HashSet<String>) {
    let survey = &plan.survey;
    let mut kept: BTreeSet<_> = survey.kept.union(&survey.kept_banks).cloned().collect();
    let mut quantized = HashSet::new();
    let mut banks = HashSet::new();
    for module in plan.linears().map(|linear| &linear.module) {
        if bank_of(module).is_none_or(|bank| banks.insert((bank, leaf(module)))) {
            quantized.extend(aliases(module).into_iter().filter(|alias| !kept.contains(alias)));
            quantized.insert(module.clone());
        }
    }
    let outside_banks = survey.kept.iter().filter(|module| bank_of(module).is_none());
    let mut others: Vec<_> = outside_banks.flat_map(|module| aliases(module)).collect();
    let is_head = |name: &String| special_part(leaf(name)) == Some(Reason::Head);
    if !quantized.iter().any(is_head) {
        others.extend([head(hints), "lm_head"].map(String::from));
    }
    let is_tower = |name: &String| special_part(name) == Some(Reason::Tower);
    if survey.kept.iter().any(is_tower) && !quantized.iter().any(is_tower) {
        others.extend(TOWERS.map(String::from));
    }
    kept.extend(others.into_iter().filter(|name| !quantized.contains(name)));
    (kept, quantized)
}

/// What the names of the quantized modules rule out.
#[derive(Default)]
struct Taken<'a> {
    parts: HashSet<&'a str>,
    in_layers: HashSet<(&'a str, usize, Within<'a>)>,
}

impl<'a> Taken<'a> {
    fn by(quantized: &'a HashSet<String>) -> Self {
        let mut taken = Self::default();
        for name in quantized {
            taken.parts.extend(name.split('.'));
            let Some(Place { stack, layer, path }) = Place::of(name) else { continue };
            let paths = path.match_indices('.').map(|(end, _)| &path[..end]).chain([path]);
            let all = path.split('.').map(Within::Part).chain(paths.take(8).map(Within::Path));
            for within in all.chain([Within::Everything]) {
                taken.in_layers.extend(endings(stack).map(|ending| (ending, layer, within)));
            }
        }
        taken
    }

    /// A module's cover, of those whose parts `allows`, and the layer that the cover is to list.
    fn loosest_cover(
        &self,
        name: &'a str,
        allows: fn(&str) -> bool,
    ) -> Option<(Cover<'a>, Option<usize>)> {
        let is_telling = |part: &&str| !COMMON.contains(part) && !is_number(part) && allows(part);
        let telling = |text: &'a str| text.split('.').filter(is_telling);
        let anywhere = |text| {
            let part = telling(text).find(|part| !self.parts.contains(part))?;
            Some((Cover::Parts(part), None))
        };
        let Some(Place { stack, layer, path }) = Place::of(name) else {
            return anywhere(name).or(name.contains('.').then_some((Cover::Parts(name), None)));
        };
        let in_layer = |within| {
            let is_free = |&ending: &&str| !self.in_layers.contains(&(ending, layer, within));
            Some((Cover::Layers(endings(stack).find(is_free)?, within), Some(layer)))
        };
        (anywhere(stack).or_else(|| in_layer(Within::Everything)).or_else(|| anywhere(path)))
            .or_else(|| {
                telling(path).map(Within::Part).chain([Within::Path(path)]).find_map(in_layer)
            })
    }
}

/// The last part of a stack's name, then its last two.
fn endings(stack: &str) -> impl Iterator<Item = &str> {
    let starts = stack.rmatch_indices('.').map(|(dot, _)| dot + 1).chain([0]).take(2);
    starts.map(|start| &stack[start..]).filter(|ending| !ending.is_empty())
}

/// compressed-tensors' entry for a cover.
fn expression(cover: &Cover, layers: &BTreeSet<usize>) -> String {
    match *cover {
        // A plain entry must not be taken for a pattern, or for a class such as `Linear`.
        Cover::Name(name) if name.starts_with(char::is_lowercase) && !name.starts_with("re:") => {
            name.to_owned()
        }
        Cover::Name(name) => format!("re:{}$", escape(name)),
        Cover::Subtree(name) => format!(r"re:{}(\..*)?$", escape(name)),
        Cover::Parts(parts) => format!("re:{}", within_name(&escape(parts))),
        Cover::Layers(stack, within) => {
            let layers: Vec<_> = layers.iter().map(usize::to_string).collect();
            let within = match within {
                Within::Everything => String::new(),
                Within::Part(part) => format!(r"\.(.*\.)?{}", escape(part)),
                Within::Path(path) => format!(r"\.{}", escape(path)),
            };
            let parts = format!(r"{}\.({}){within}", escape(stack), layers.join("|"));
            format!("re:{}", within_name(&parts))
        }
    }
}

/// ModelOpt's entries. A glob has no alternatives, so a cover takes several.
fn globs(
    covers: &Covers,
    kept: &BTreeSet<String>,
    quantized: &HashSet<String>,
) -> Result<Vec<String>> {
    let literal = |text: &str| text.replace('[', "[[]").replace('*', "[*]").replace('?', "[?]");
    let below = |name: &str| kept.range(format!("{name}.")..format!("{name}/")).next().is_some();
    // A loader may move whatever is not within a layer to the top.
    let outer = kept.iter().map(|name| Place::of(name).map_or(&**name, |place| place.stack));
    let outer: HashSet<_> = outer.flat_map(|name| name.split('.')).collect();
    let mut globs = BTreeSet::new();
    let mut add = |start: &str, rest: &str| {
        let is_outermost = outer.contains(start) || kept.contains(start) || below(start);
        for parent in ["*."].into_iter().chain(is_outermost.then_some("")) {
            let glob = format!("{parent}{}{rest}", literal(start));
            globs.extend([format!("{glob}.*"), glob]);
        }
    };
    let mut names = Vec::new();
    for (cover, layers) in covers {
        match *cover {
            Cover::Name(name) => names.push(literal(name)),
            Cover::Subtree(name) | Cover::Parts(name) => add(name, ""),
            Cover::Layers(stack, within) => {
                for start in layers.iter().map(|layer| format!("{stack}.{layer}")) {
                    match within {
                        Within::Everything => add(&start, ""),
                        Within::Path(path) => add(&start, &format!(".{}", literal(path))),
                        Within::Part(part) => {
                            for gap in [".", ".*."] {
                                add(&start, &format!("{gap}{}", literal(part)));
                            }
                        }
                    }
                }
            }
        }
    }
    let globs = globs.into_iter().chain(names).filter(|glob| !glob.is_empty());
    let mut globs = Vec::from_iter(globs.collect::<BTreeSet<_>>());
    for index in found_in(quantized, &globs)? {
        if let Some((at, letter)) = globs[index].char_indices().rfind(|(_, c)| c.is_alphanumeric())
        {
            globs[index].replace_range(at..at + letter.len_utf8(), &format!("[{letter}]"));
        }
    }
    Ok(globs)
}

/// The plain names of the fused layers that stay. vLLM tries globs on its own name for a fused
/// layer, which differs from model to model, and looks up the members only among plain names.
fn fused_members(
    plan: &Plan,
    hints: &Hints,
    globs: &Selection,
    quantized: &HashSet<String>,
) -> Result<Vec<String>> {
    let kept =
        Vec::from_iter(plan.survey.kept.iter().filter(|name| bank_of(name).is_none()).cloned());
    let unsafe_names = found_in(quantized, &kept)?;
    let mut members = Vec::new();
    for group in fused(&Vec::from_iter(kept.iter().map(String::as_str)), hints) {
        let is_plain = |index: &usize| {
            !unsafe_names.contains(index) && !kept[*index].contains(['*', '?', '['])
        };
        let any_sibling = format!("{}_fused", kept[group[0]]);
        if group.len() > 1 && group.iter().all(is_plain) && !globs.selects(&any_sibling)? {
            members.extend(group.into_iter().map(|index| kept[index].clone()));
        }
    }
    Ok(members)
}

/// The indices of the entries that a quantized module's name contains. vLLM would exclude that
/// module too, unless the entry is a glob, as brackets around one letter make it.
fn found_in(quantized: &HashSet<String>, entries: &[String]) -> Result<HashSet<usize>> {
    let finder = AhoCorasick::new(entries).map_err(|error| Error::Invalid(error.to_string()))?;
    let found = quantized.iter().flat_map(|name| finder.find_overlapping_iter(name));
    Ok(found.map(|found| found.pattern().as_usize()).collect())
}

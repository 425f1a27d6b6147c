//! The checks across modules: the index, the ignore list, fused siblings and banks of experts.

use std::collections::{BTreeMap, BTreeSet};

use mxcast_layers::{Hints, Reason, bank_of, fused, not_linear, special_part};

use super::declared::Declared;
use super::module::Tensors;
use super::{Fault, FaultKind, Verdict};
use crate::Result;
use crate::anatomy::experts::loaders_bank;
use crate::anatomy::{ROUTERS, head, is_router};
use crate::read::{INDEX, Model};
use crate::scheme::Layout;

/// The endings of the tensors that only a quantized module has, in any layout.
pub const QUANTIZED_ENDINGS: [&str; 4] =
    [".weight_packed", ".weight_scale", ".weight_global_scale", ".weight_scale_2"];

/// A module with a weight.
pub struct Module<'a> {
    pub name: &'a str,
    /// The shape of its weight if that is not quantized, and otherwise just that of a matrix.
    pub shape: &'a [usize],
    /// Whether it is stored quantized, rightly or not.
    pub is_quantized: bool,
    /// Its quantized tensors, if they can be decoded.
    pub tensors: Option<Tensors<'a>>,
}

pub fn check<'a>(
    model: &'a Model,
    hints: &Hints,
    declared: &Declared,
    verdict: &mut Verdict,
) -> Result<Vec<Module<'a>>> {
    let faults = &mut verdict.faults;
    for (tensor, shard) in &model.absent {
        let message = format!("is missing from {shard}, where the index puts it");
        faults.push(Fault::new(FaultKind::Index, tensor, message));
    }
    for tensor in &model.unlisted {
        faults.push(Fault::new(FaultKind::Index, tensor, format!("is not listed in {INDEX}")));
    }

    let mut modules = modules(model, declared.layout);
    for module in &mut modules {
        check_module(model, module, hints, declared, faults)?;
    }
    let names: Vec<_> = modules.iter().map(|module| module.name).collect();
    let (head, class) = (head(hints), Some("Linear"));
    if model.config.has_tied_head()
        && !names.iter().any(|name| special_part(name) == Some(Reason::Head))
        && !declared.ignores(head, class)?
        && declared.group_of(head, class)?.is_some()
    {
        let message = "is tied to the embedding, so it must be in the ignore list";
        faults.push(Fault::new(FaultKind::IgnoreList, head, message));
    }
    if !modules.iter().any(|module| module.is_quantized) {
        let folder = model.folder.display().to_string();
        faults.push(Fault::new(FaultKind::Missing, folder, "holds no quantized weights"));
    }
    for group in fused(&names, hints) {
        faults.extend(group[1..].iter().filter_map(|&i| differs(&modules[i], &modules[group[0]])));
    }
    check_routers(model, &modules, faults);
    check_banks(model, &modules, verdict);
    Ok(modules)
}

/// The modules, sorted by name.
fn modules(model: &Model, layout: Layout) -> Vec<Module<'_>> {
    let own = if layout == Layout::GptOss { &["_blocks", "_scales"][..] } else { &[] };
    let mut modules = BTreeMap::new();
    for tensor in &model.tensors {
        let mut endings = QUANTIZED_ENDINGS.iter().chain(own);
        let quantized = endings.find_map(|ending| tensor.name.strip_suffix(ending));
        if let Some(name) = quantized.or(tensor.name.strip_suffix(".weight")) {
            let shape = &tensor.shape[..];
            let module = Module { name, shape, is_quantized: false, tensors: None };
            let module = modules.entry(name).or_insert(module);
            if quantized.is_some() || tensor.is_fp8() {
                (module.is_quantized, module.shape) = (true, &[1, 1]);
            }
        }
    }
    modules.into_values().collect()
}

/// Compares how a module is stored with what the config says of it.
fn check_module<'a>(
    model: &'a Model,
    module: &mut Module<'a>,
    hints: &Hints,
    declared: &Declared,
    faults: &mut Vec<Fault>,
) -> Result<()> {
    let Module { name, shape, is_quantized, .. } = *module;
    let class = match not_linear(&mxcast_layers::Module { name, shape }, hints) {
        None => Some("Linear"),
        Some(Reason::Embedding) => Some("Embedding"),
        Some(_) => None,
    };
    let is_router = is_router(name);
    // NVIDIA's releases leave routers out of the list, and the engines that read them expect that.
    let needs_entry = class.is_some() && !(is_router && declared.layout == Layout::ModelOpt);
    let problem =
        match (is_quantized, declared.ignores(name, class)?, declared.group_of(name, class)?) {
            (false, false, Some(group)) if needs_entry && group.scheme.is_some() => {
                Some("is not quantized, and is missing from the ignore list")
            }
            (false, ..) => None,
            (true, true, _) => Some("is quantized, but is in the ignore list"),
            (true, false, None) => Some("is quantized, but no group's targets include it"),
            (true, false, Some(group)) => {
                module.tensors = Tensors::find(model, name, group, faults)?;
                is_router.then_some("is a quantized router, which loaders do not read: ignore it")
            }
        };
    faults.extend(problem.map(|problem| Fault::new(FaultKind::IgnoreList, name, problem)));
    Ok(())
}

/// How a module differs from the first of the siblings that it is fused with.
fn differs(module: &Module, first: &Module) -> Option<Fault> {
    let state = |module: &Module| if module.is_quantized { "quantized" } else { "unquantized" };
    let unequal = |what: &str, own: &[f32], other: &[f32]| {
        let (own, other) = own.iter().zip(other).find(|(own, other)| own != other)?;
        Some((format!("has the {what} {own}"), format!("has {other}")))
    };
    let (own, other) = match (&module.tensors, &first.tensors) {
        _ if module.is_quantized != first.is_quantized => {
            (format!("is {}", state(module)), format!("is {}", state(first)))
        }
        (Some(own), Some(other)) if own.scheme != other.scheme => {
            (format!("is {}", own.scheme.format), format!("is {}", other.scheme.format))
        }
        (Some(own), Some(other)) => {
            unequal("global scale", &own.global_scales, &other.global_scales)
                .or_else(|| unequal("activation scale", &own.input_scales, &other.input_scales))?
        }
        _ => return None,
    };
    let message = format!("{own}, but {}, which engines fuse it with, {other}", first.name);
    Some(Fault::new(FaultKind::Siblings, module.name, message))
}

/// A name without its numbers, which the same module has in every layer.
fn kind(name: &str) -> String {
    name.replace(|c: char| c.is_ascii_digit(), "")
}

/// Each part of a dotted name but the first, after the module that holds it.
fn parts(name: &str) -> impl Iterator<Item = (&str, &str)> {
    let dots = name.match_indices('.');
    dots.filter_map(|(dot, _)| Some((&name[..dot], name[dot + 1..].split('.').next()?)))
}

/// A router must have experts beside it, if it has them in other layers.
fn check_routers(model: &Model, modules: &[Module], faults: &mut Vec<Fault>) {
    let routers = modules.iter().flat_map(|m| parts(m.name)).filter(|(_, p)| ROUTERS.contains(p));
    let mut children: BTreeMap<_, _> =
        routers.map(|(parent, _)| (parent, BTreeSet::new())).collect();
    for tensor in &model.tensors {
        let is_stack = loaders_bank(&tensor.name, &tensor.shape).is_some();
        for (parent, child) in parts(&tensor.name) {
            if let Some(own) = children.get_mut(parent) {
                own.insert(if is_stack { "experts" } else { child });
            }
        }
    }
    let (mixtures, others): (Vec<_>, Vec<_>) =
        children.into_iter().partition(|(_, own)| own.contains("experts"));
    let mixtures: BTreeMap<_, _> = mixtures.into_iter().map(|(p, own)| (kind(p), own)).collect();
    for (parent, own) in others {
        // A dense layer may have a `gate` too, but then has projections that a mixture lacks.
        if mixtures.get(&kind(parent)).is_some_and(|mixture| own.is_subset(mixture)) {
            let message = "is missing: the layer has a router, and no experts";
            faults.push(Fault::new(FaultKind::Missing, format!("{parent}.experts"), message));
        }
    }
}

/// Each bank must have all its experts, each expert all its projections, and each stack as many
/// experts as the config says. Loaders leave what is absent uninitialised.
fn check_banks(model: &Model, modules: &[Module], verdict: &mut Verdict) {
    let Verdict { faults, warnings, .. } = verdict;
    let mut missing =
        |name: String, message: &str| faults.push(Fault::new(FaultKind::Missing, name, message));
    let declared = model.config.fewest_experts();
    let mut banks = BTreeMap::<_, BTreeMap<usize, BTreeSet<_>>>::new();
    for Module { name, tensors, .. } in modules {
        if let Some(bank) = bank_of(name)
            && let Some((expert, projection)) = name[bank.len() + 1..].split_once('.')
            && let Ok(expert) = expert.parse()
        {
            banks.entry(bank).or_default().entry(expert).or_default().insert(projection);
        } else if let Some(Tensors { shape, .. }) = tensors
            && let (&[experts, _, _], Some(count)) = (&shape[..], declared)
            && experts < count
        {
            missing(
                name.to_string(),
                &format!("holds {experts} experts, and the config has {count}"),
            );
        }
    }
    // Where the config is silent, banks whose names differ only in their layers are compared.
    let mut largest = BTreeMap::<_, usize>::new();
    for (bank, experts) in &banks {
        let count = largest.entry(kind(bank)).or_default();
        *count = experts.len().max(*count);
    }
    for (bank, experts) in &banks {
        let absent = (0..).find(|expert| !experts.contains_key(expert)).unwrap_or(0);
        let most = largest[&kind(bank)];
        if absent < declared.unwrap_or(0).max(experts.len()) {
            missing(format!("{bank}.{absent}"), "is missing: a whole expert is absent");
        } else if declared.is_none() && absent < most {
            warnings.push(format!(
                "{bank} has {absent} experts and another layer {most}: unless the model was \
                 pruned, some are missing"
            ));
        }
        let fullest = experts.values().max_by_key(|projections| projections.len());
        for (expert, own) in experts {
            if let Some(projection) = fullest.and_then(|all| all.difference(own).next()) {
                missing(
                    format!("{bank}.{expert}.{projection}"),
                    "is missing, but other experts have it",
                );
            }
        }
    }
}

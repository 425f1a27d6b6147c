//! The faults of a checkpoint that agrees with itself, and that engines misread all the same.

use std::collections::{BTreeSet, HashSet};

use mxcast_layers::{Hints, Place, Reason, Roles, bank_of, is_held_as_floats, leaf};

use super::declared::Declared;
use super::structure::Module;
use super::{Fault, FaultKind, Verdict};
use crate::Result;
use crate::anatomy::experts::loaders_bank;
use crate::anatomy::{is_gpt_oss, renaming};
use crate::read::Model;
use crate::scheme::Layout;

pub fn check(
    model: &Model,
    hints: &Hints,
    declared: &Declared,
    modules: &[Module],
    verdict: &mut Verdict,
) -> Result<()> {
    quantized_modules(hints, modules, verdict);
    if declared.layout == Layout::CompressedTensors {
        renamed_modules(hints, declared, modules, &mut verdict.faults)?;
    }
    kept_stacks(model, declared, &mut verdict.faults)?;
    if declared.needs_cache_scales {
        cache_scales(model, modules, &mut verdict.faults);
    }
    let layers = modules.iter().filter(|m| m.is_quantized).filter_map(|m| Place::of(m.name));
    let stack = layers.map(|place| place.stack).collect::<BTreeSet<_>>();
    if let ([stack], Some(depth)) = (&Vec::from_iter(stack)[..], hints.depth) {
        let places = model.tensors.iter().filter_map(|tensor| Place::of(&tensor.name));
        let present: HashSet<_> = places.filter(|p| p.stack == *stack).map(|p| p.layer).collect();
        // Some pruned models have layers that do nothing, so this is no proof of a fault.
        if let Some(layer) = (0..depth).find(|layer| !present.contains(layer)) {
            verdict.warnings.push(format!(
                "{stack}.{layer} has no tensors, though the config has {depth} layers"
            ));
        }
    }
    Ok(())
}

/// Modules that are quantized although engines need them otherwise.
fn quantized_modules(hints: &Hints, modules: &[Module], verdict: &mut Verdict) {
    let described = modules.iter().map(|m| mxcast_layers::Module { name: m.name, shape: m.shape });
    let roles = Roles::of(&described.collect::<Vec<_>>(), hints);
    let (mut banks, mut warned) = (BTreeSet::new(), BTreeSet::new());
    for (module, reason) in modules.iter().zip(roles.reasons).filter(|(m, _)| m.is_quantized) {
        let name = module.name;
        banks.extend(bank_of(name).filter(|_| is_gpt_oss(hints)));
        if is_held_as_floats(name) {
            let message = "is quantized, but engines hold it as floats, and cannot load it";
            verdict.faults.push(Fault::new(FaultKind::Unloadable, name, message));
        } else if let Some(reason @ (Reason::Floats | Reason::Draft | Reason::Outside)) = reason
            && warned.insert(reason)
        {
            let risk = match reason {
                Reason::Floats => "some engines need it as floats",
                Reason::Draft => "it belongs to the multi-token predictor",
                _ => "it is outside the main stack of layers",
            };
            verdict
                .warnings
                .push(format!("{name} is quantized, though {risk}: not every loader reads it"));
        }
    }
    let message = "has a tensor for each expert, in which form no engine loads gpt-oss";
    verdict
        .faults
        .extend(banks.into_iter().map(|bank| Fault::new(FaultKind::Unloadable, bank, message)));
}

/// Modules that stay, and that the ignore list misses under the name that a loader gives them.
fn renamed_modules(
    hints: &Hints,
    declared: &Declared,
    modules: &[Module],
    faults: &mut Vec<Fault>,
) -> Result<()> {
    for &Module { name, shape, .. } in modules.iter().filter(|module| !module.is_quantized) {
        // Where transformers has no `nn.Linear` for a router, only its stored name counts.
        let is_plain_router = leaf(name) == "gate" && !hints.is_any(&["phimoe"]);
        if let Some(other) = renaming::in_transformers(name, hints).filter(|_| !is_plain_router)
            && mxcast_layers::not_linear(&mxcast_layers::Module { name, shape }, hints).is_none()
            && declared.ignores_exactly(name)?
            && !declared.ignores_exactly(&other)?
            && declared.group_of(&other, Some("Linear"))?.is_some()
        {
            let message =
                format!("stays, but transformers calls it {other}, which the ignore list misses");
            faults.push(Fault::new(FaultKind::IgnoreList, name, message));
        }
    }
    Ok(())
}

/// Stacks of experts that stay, and that an engine expects to be quantized.
fn kept_stacks(model: &Model, declared: &Declared, faults: &mut Vec<Fault>) -> Result<()> {
    let floats = model.tensors.iter().filter(|t| t.float().is_some() && t.is_parameter());
    let banks: BTreeSet<_> = floats.filter_map(|t| loaders_bank(&t.name, &t.shape)).collect();
    for bank in banks {
        let mut is_expected = true;
        // vLLM decides for the whole bank by its first expert.
        for expert in ["0.down_proj", "0.w2"].map(|projection| format!("{bank}.{projection}")) {
            is_expected &= !declared.ignores(&expert, None)?
                && declared.group_of(&expert, Some("Linear"))?.is_some();
        }
        if is_expected {
            let message = "is not quantized, but the ignore list misses its experts";
            faults.push(Fault::new(FaultKind::IgnoreList, bank, message));
        }
    }
    Ok(())
}

/// Each quantized attention needs the scales of its cache.
fn cache_scales(model: &Model, modules: &[Module], faults: &mut Vec<Fault>) {
    let quantized = modules.iter().filter(|module| module.is_quantized);
    for attention in quantized.filter_map(|module| module.name.strip_suffix(".k_proj")) {
        for (scale, projection) in [("k_scale", "k_proj"), ("v_scale", "v_proj")] {
            let older = format!("{projection}.{scale}");
            if model.part(attention, scale).or(model.part(attention, &older)).is_none() {
                let message = "is missing, but the config's kv_cache_scheme needs it";
                faults.push(Fault::new(
                    FaultKind::ActivationScale,
                    format!("{attention}.{scale}"),
                    message,
                ));
            }
        }
    }
}

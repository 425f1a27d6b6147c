//! The names that loaders give to a checkpoint's modules. A config must hold under them too.

use mxcast_layers::{Hints, bank_of, leaf};

/// A module's stored name, and those of the layers that a loader makes of it or fuses it into.
#[rustfmt::skip]
const LEAVES: &[(&str, &[&str])] = &[
    ("q_proj", &["qkv_proj"]),
    ("query", &["qkv_proj", "q_proj"]),
    ("key", &["k_proj"]),
    ("value", &["v_proj"]),
    ("gate_proj", &["gate_up_proj"]),
    ("w1", &["w13", "gate_up_proj", "gate_proj"]),
    ("w3", &["up_proj"]),
    ("w2", &["down_proj"]),
    ("q_a_proj", &["fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa"]),
    ("wq_a", &["fused_wqa_wkv", "q_a_proj"]),
    ("wq_b", &["q_b_proj"]),
    ("wkv", &["kv_proj"]),
    ("wkv_b", &["kv_b_proj"]),
    ("wo", &["o_proj"]),
    ("wo_a", &["o_a_proj"]),
    ("wo_b", &["o_b_proj"]),
    ("in_proj_qkv", &["in_proj_qkvz"]),
    ("in_proj_a", &["in_proj_ba"]),
    ("a_proj", &["in_proj_ba"]),
    ("gate", &["router"]),
    ("router", &["gate"]),
];

/// What loaders call the projections of an expert, whatever the checkpoint calls them.
const EXPERT_LEAVES: [&str; 7] =
    ["gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3"];

/// What loaders call towers and projectors, whatever the checkpoint calls them.
pub const TOWERS: [&str; 5] =
    ["vision_tower", "vision_model", "visual", "audio_tower", "multi_modal_projector"];

/// Parts of stored names that transformers is known to replace, by model type.
const REPLACED: [(&str, &str, &str); 4] = [
    ("mllama", "multi_modal_projector", "model.multi_modal_projector"),
    ("nemotron_h", "backbone.", "model."),
    ("phimoe", "block_sparse_moe.gate", "mlp.router"),
    ("step3p7", "vit_large_projector", "model.multi_modal_projector"),
];

/// The other names that a loader may have for a module.
pub fn aliases(module: &str) -> Vec<String> {
    if let Some(bank) = bank_of(module) {
        return EXPERT_LEAVES.iter().map(|leaf| format!("{bank}.0.{leaf}")).collect();
    }
    // Granite's router holds its weight in a child that loaders do not have.
    let module = module.strip_suffix(".layer").unwrap_or(module);
    let own = leaf(module);
    let others = LEAVES.iter().filter(|(stored, _)| *stored == own).flat_map(|(_, others)| *others);
    others.map(|other| format!("{}{other}", &module[..module.len() - own.len()])).collect()
}

/// The name that transformers is known to give a module, if it is not the stored one.
pub fn in_transformers(module: &str, hints: &Hints) -> Option<String> {
    let mut known = REPLACED.iter().filter(|(model_type, ..)| hints.is_any(&[model_type]));
    let (_, stored, own) =
        known.find(|(_, stored, own)| module.contains(stored) && !module.contains(own))?;
    Some(module.replacen(stored, own, 1))
}

//! Tells the projections of a model's main stack from everything else.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use crate::name::{Place, leaf, parent};
use crate::vocabulary::is_projection;
use crate::{Hints, Module, Reason, fused};

/// Names that decide for everything below them. A `*` at either end stands for any text.
#[rustfmt::skip]
const SUBTREES: &[(Reason, &[&str])] = &[
    (Reason::Tower, &[
        "vision*", "visual*", "audio*", "image_*", "speech_*", "*_vision", "*_audio", "vit", "vpm",
        "apm", "*projector", "mlp1", "connector", "aligner", "merger", "patch_merger", "resampler",
        "perceiver", "qformer",
    ]),
    (Reason::Draft, &["mtp", "mtp_*", "eh_proj"]),
    (Reason::Head, &[
        "head", "*_head", "embed_out", "unembed", "output_layer", "output_projection", "proj_out",
        "cls", "classifier", "pooler", "score", "qa_outputs",
    ]),
    (Reason::Router, &[
        "gate", "router", "*_router", "shared_expert_gate", "in_proj_a", "in_proj_b", "in_proj_ba",
    ]),
];

/// Names that decide for a module itself.
#[rustfmt::skip]
const LEAVES: &[(Reason, &[&str])] = &[
    (Reason::Norm, &["*norm*", "*Norm*", "ln", "ln_*", "*_ln"]),
    (Reason::Embedding, &[
        "*embed*", "*_emb", "emb", "wte", "wpe", "shared", "*relative_attention_bias", "codebook",
    ]),
    (Reason::Conv1d, &["c_attn", "c_fc", "c_proj", "q_attn"]),
];

/// Projections whose weights engines use directly: latent attention folds its up projection into
/// the queries, DeepSeek-V4 multiplies its output by groups, and Mamba's scan takes two matrices.
const USED_DIRECTLY: &[&str] =
    &["kv_b_proj", "wkv_b", "k_b_proj", "v_b_proj", "wo_a", "o_a_proj", "x_proj", "dt_proj"];

/// Projections that an engine holds as floats in one family alone.
const FLOATS_IN_FAMILY: &[(&str, &[&str])] =
    &[("mistral_large4", &["kv_a_proj_with_mqa", "wkv_a_with_mqa"]), ("inkling2", &["wo_ud"])];

/// Modules, by their parents and their own names, that no engine loads quantized.
#[rustfmt::skip]
const HELD_AS_FLOATS: &[(&str, &[&str])] = &[
    ("indexer", &["wk", "weights_proj", "key_value_projection", "key_gate_projection", "key_projection"]),
    ("compressor", &["wkv", "wgate", "kv_proj", "gate_proj"]),
    ("*", &[
        "input_mix_weight_down", "input_mix_weight_up", "block_inject_weight", "sparse_indexer_w",
        "wk_index", "wv_index", "wkv_index", "attn_res_proj", "mlp_res_proj", "self_attention_res_proj",
    ]),
];

/// Projections that are gates if they have about one output for each head of attention.
const HEAD_GATES: &[&str] = &["g_proj", "a_proj", "b_proj"];

/// The parts of a stack's name that mark a language model, and those that say nothing of its job.
const LANGUAGE: &[&str] = &["language_model", "llm", "thinker"];
const NEUTRAL: &[&str] =
    &["model", "transformer", "backbone", "encoder", "decoder", "layers", "layer", "blocks", "h"];

/// What becomes of each of a model's modules by default.
#[derive(Clone, Debug)]
pub struct Roles {
    /// Why each module stays, or `None` for one that is quantized.
    pub reasons: Vec<Option<Reason>>,
    /// Whether the model's structure was recognised. If not, these are [`Roles::by_exclusion`].
    pub recognised: bool,
}

impl Roles {
    /// Quantizes the projections of the main stack, and nothing else.
    pub fn of(modules: &[Module], hints: &Hints) -> Self {
        let stacks = main_stacks(modules, hints);
        if stacks.is_empty() {
            return Self::by_exclusion(modules, hints);
        }
        // With an encoder and a decoder, the config's depth is that of only one of them.
        let depth = hints.depth.filter(|_| stacks.len() == 1).unwrap_or(usize::MAX);
        let reason = |module: &Module| match Place::of(module.name) {
            Some(place) if stacks.contains(&place.stack) => match place.layer >= depth {
                true => not_linear(module, hints).or(Some(Reason::Draft)),
                false => within_layer(module, place, hints),
            },
            _ => special(module, hints).or(Some(Reason::Outside)),
        };
        let mut reasons: Vec<_> = modules.iter().map(reason).collect();

        let names: Vec<_> = modules.iter().map(|module| module.name).collect();
        for group in fused(&names, hints) {
            if let [alone] = group[..]
                && HEAD_GATES.contains(&leaf(names[alone]))
                && matches!(*modules[alone].shape, [outputs, inputs] if outputs <= inputs / 8)
            {
                reasons[alone].get_or_insert(Reason::Router);
            }
        }
        Self { reasons, recognised: true }
    }

    /// Quantizes every linear layer that is not known to be special.
    pub fn by_exclusion(modules: &[Module], hints: &Hints) -> Self {
        let reasons = modules.iter().map(|module| special(module, hints)).collect();
        Self { reasons, recognised: false }
    }
}

/// Why a module is not a linear layer; `None` if it is one.
pub fn not_linear(module: &Module, hints: &Hints) -> Option<Reason> {
    let leaf = leaf(module.name);
    match look_up(LEAVES, leaf) {
        Some(Reason::Norm) => Some(Reason::Norm),
        _ if module.shape.len() != 2 || module.name.is_empty() => Some(Reason::NotLinear),
        Some(Reason::Embedding) if look_up(SUBTREES, leaf).is_none() => Some(Reason::Embedding),
        Some(Reason::Conv1d) if hints.uses_conv1d => Some(Reason::Conv1d),
        _ => None,
    }
}

/// Whether engines are known to have no quantized form of a module.
pub fn is_held_as_floats(name: &str) -> bool {
    let is_listed = |(within, leaves): &(&str, &[&str])| {
        leaves.contains(&leaf(name)) && ["*", leaf(parent(name))].contains(within)
    };
    HELD_AS_FLOATS.iter().any(is_listed)
}

/// The role of the outermost part of a name that is known to be a tower, a head or the like.
pub fn special_part(name: &str) -> Option<Reason> {
    name.split('.').find_map(|part| look_up(SUBTREES, part))
}

/// What is known of a module by its name and shape alone.
fn special(module: &Module, hints: &Hints) -> Option<Reason> {
    let is_head = || spans_vocabulary(module, hints).then_some(Reason::Head);
    let is_floats = || is_held_as_floats(module.name).then_some(Reason::Floats);
    special_part(module.name)
        .or_else(|| not_linear(module, hints))
        .or_else(is_head)
        .or_else(is_floats)
}

fn spans_vocabulary(module: &Module, hints: &Hints) -> bool {
    matches!(*module.shape, [rows, _] if Some(rows) == hints.vocabulary)
        && Place::of(module.name).is_none()
}

/// Why a module stays although its layer is in the main stack.
fn within_layer(module: &Module, Place { path, .. }: Place, hints: &Hints) -> Option<Reason> {
    let in_family = |&(family, leaves): &(&str, &[&str])| {
        leaves.contains(&leaf(path)) && hints.is_any(&[family])
    };
    let needs_floats = || {
        USED_DIRECTLY.contains(&leaf(path))
            || is_held_as_floats(path)
            || FLOATS_IN_FAMILY.iter().any(in_family)
    };
    (special_part(path).or_else(|| not_linear(module, hints)))
        .or_else(|| needs_floats().then_some(Reason::Floats))
        .or_else(|| (!is_projection(path)).then_some(Reason::Unrecognised))
}

/// The stack that does the model's own work, and its twin if it is an encoder or a decoder.
fn main_stacks<'a>(modules: &[Module<'a>], hints: &Hints) -> Vec<&'a str> {
    // A tower is the main stack only of a model that has no other, such as a vision transformer.
    let is_plain =
        |module: &Module| Place::of(module.name).is_some() && special(module, hints).is_none();
    let only_towers = !modules.iter().any(is_plain);
    let mut sizes = BTreeMap::<_, usize>::new();
    for module in modules {
        if let Some(place) = Place::of(module.name)
            && special_part(place.stack).is_none_or(|role| role == Reason::Tower && only_towers)
            && within_layer(module, place, hints).is_none()
        {
            let size = sizes.entry(place.stack).or_default();
            *size = size.saturating_add(module.shape[0].saturating_mul(module.shape[1]));
        }
    }
    let tables = modules.iter().filter(|module| spans_vocabulary(module, hints));
    let beside_tokens: HashSet<_> = tables.map(|table| parent(table.name)).collect();
    let rank = |&(&stack, &size): &(&&str, &usize)| {
        let is_language = stack.split('.').any(|part| LANGUAGE.contains(&part));
        let qualifiers = stack.split('.').filter(|part| !NEUTRAL.contains(part)).count();
        (is_language, beside_tokens.contains(parent(stack)), Reverse(qualifiers), size)
    };
    let Some((&main, _)) = sizes.iter().max_by_key(rank) else { return Vec::new() };
    let as_decoder = |stack: &str| stack.replace("encoder", "decoder");
    sizes.into_keys().filter(|stack| as_decoder(stack) == as_decoder(main)).collect()
}

fn look_up(table: &[(Reason, &[&str])], part: &str) -> Option<Reason> {
    let matches = |name: &&str| match (name.strip_prefix('*'), name.strip_suffix('*')) {
        (Some(_), Some(_)) => part.contains(&name[1..name.len() - 1]),
        (Some(ending), None) => part.ends_with(ending),
        (None, Some(start)) => part.starts_with(start),
        (None, None) => part == *name,
    };
    table.iter().find(|(_, names)| names.iter().any(matches)).map(|&(reason, _)| reason)
}

//! The linear layers that serving engines concatenate into one.
//!
//! An engine keeps one global scale for such a group, and cannot load one that is partly quantized.

use std::collections::HashMap;

use crate::name::{leaf, parent};
use crate::vocabulary::is_output_projection;
use crate::{Hints, Module};

/// The members that a group must have, those that join it when present, and, if it is not fused
/// everywhere, the model types or parents' names for which it is. Earlier rows win.
#[rustfmt::skip]
const FUSIONS: &[[&[&str]; 3]] = &[
    [&["q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj"], &["g_proj"], &["kimi_linear", "kimi_k3"]],
    [&["q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj"], &["g_proj", "g_a_proj"], &[]],
    [&["q_proj", "k_proj", "v_proj", "b_proj", "forget_gate.f_a_proj"], &["g_proj", "g_a_proj"], &[]],
    [&["q_proj", "k_proj", "v_proj", "b_proj"], &[], &["bailing_hybrid"]],
    [&["q_proj", "k_proj", "v_proj", "gate_proj"], &[], &["beam"]],
    [&["q_proj", "k_proj", "v_proj", "sparse_indexer_q"], &["sparse_indexer_k", "sparse_indexer_z", "g_proj"], &[]],
    [&["q_proj", "k_proj", "g_proj"], &["v_proj"], &["linear_attn", "olmo_hybrid", "ricursive", "step5"]],
    [&["q_proj", "k_proj"], &["v_proj", "output_gate_proj", "index_q_proj", "index_k_proj"], &[]],
    [&["k_proj", "v_proj"], &[], &[]],
    [&["q", "k", "v"], &[], &["attn", "self_attn"]],
    [&["wq", "wk"], &["wv"], &[]],
    [&["query", "key"], &["value"], &[]],
    [&["key_proj", "value_proj"], &[], &["ple", "qwen4_exp"]],
    [&["wq_du", "wk_dv", "wv_dv"], &["wr_du", "gate_attn", "attn_sink_proj"], &[]],
    [&["gate_proj", "up_proj"], &[], &[]],
    [&["gate_proj", "dense_h_to_4h"], &[], &[]],
    [&["w1", "w3"], &[], &[]],
    [&["w1", "w2"], &[], &["qwen"]],
    [&["fc1", "fc3"], &[], &["dots_ocr", "aimv2"]],
    [&["c_fc_0", "c_fc_1"], &[], &[]],
    [&["q_a_proj", "kv_a_proj_with_mqa"], &["g_proj"], &[]],
    [&["q_a_proj", "kv_proj"], &[], &[]],
    [&["wq_a", "wkv_a_with_mqa"], &[], &[]],
    [&["wq_a", "wkv"], &[], &[]],
    [&["kv_proj", "gate_proj"], &[], &[]],
    [&["wkv", "wgate"], &[], &[]],
    [&["wk", "weights_proj"], &[], &[]],
    [&["in_proj_qkv", "in_proj_z"], &[], &[]],
    [&["in_proj_b", "in_proj_a"], &[], &[]],
    [&["input_mix_weight_down", "block_inject_weight"], &[], &[]],
];

/// Divides modules into the groups, of indices, that an engine is known to fuse. A module that
/// nothing is fused with is alone in its group.
pub fn fused(names: &[&str], hints: &Hints) -> Vec<Vec<usize>> {
    let mut free: HashMap<&str, usize> = names.iter().copied().zip(0..).collect();
    let mut groups = Vec::new();
    for [required, optional, only_in] in FUSIONS {
        let everywhere = only_in.is_empty() || hints.is_any(only_in);
        for first in names.iter().filter(|name| leaf(name) == required[0]) {
            let named = |member| format!("{}{member}", &first[..first.len() - required[0].len()]);
            if (everywhere || only_in.contains(&leaf(parent(first))))
                && required.iter().all(|member| free.contains_key(&*named(member)))
            {
                let members = required.iter().chain(*optional);
                groups.push(members.filter_map(|member| free.remove(&*named(member))).collect());
            }
        }
    }
    groups.extend(free.into_values().map(|index| vec![index]));
    groups.sort_unstable();
    groups
}

/// Divides linear layers into the groups that share an NVFP4 global scale.
///
/// Sharing costs almost nothing, and an engine that fuses layers with different scales computes
/// wrong numbers. So all that could be fused share one: the children of one parent with the same
/// input size, except for output projections.
pub fn sharing_a_scale(modules: &[Module], hints: &Hints) -> Vec<Vec<usize>> {
    let names: Vec<_> = modules.iter().map(|module| module.name).collect();
    let (mut groups, mut by_input) = (Vec::<Vec<usize>>::new(), HashMap::new());
    for group in fused(&names, hints) {
        let (Module { name, shape }, mut place) = (modules[group[0]], groups.len());
        if !is_output_projection(name) {
            // transformers moves some of Kimi's projections into a child as it loads them.
            let owner = parent(name).trim_end_matches(".forget_gate");
            place = *by_input.entry((owner, shape.last())).or_insert(place);
        }
        match groups.get_mut(place) {
            Some(earlier) => earlier.extend(group),
            None => groups.push(group),
        }
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_children_of_one_parent_are_fused() {
        let names = ["a.k_proj", "a.o_proj", "a.q_proj", "a.v_proj", "e.0.w1", "e.1.w3", "xq_proj"];
        let groups = fused(&names, &Hints::default());
        assert_eq!(groups, [vec![1], vec![2, 0, 3], vec![4], vec![5], vec![6]]);
    }

    #[test]
    fn a_layer_shares_its_scale_under_its_stored_name_and_its_name_in_memory() {
        for name in ["attn.f_b_proj", "attn.forget_gate.f_b_proj"] {
            let modules = [name, "attn.g_b_proj"].map(|name| Module { name, shape: &[64, 16] });
            assert_eq!(sharing_a_scale(&modules, &Hints::default()), [[0, 1]]);
        }
    }

    #[test]
    fn some_members_are_fused_only_in_some_models() {
        let names = ["q_proj", "k_proj", "v_proj", "g_proj", "b_proj", "f_a_proj"];
        let olmo = Hints { model_types: vec!["olmo_hybrid".into()], ..Hints::default() };
        assert_eq!(fused(&names[..4], &Hints::default()), [vec![0, 1, 2], vec![3]]);
        assert_eq!(fused(&names[..4], &olmo), [vec![0, 1, 3, 2]]);
        assert_eq!(fused(&names, &Hints::default()), [vec![0, 1, 2, 4, 5, 3]]);
    }
}

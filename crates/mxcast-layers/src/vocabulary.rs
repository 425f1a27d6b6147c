//! The words from which models name their projections and the blocks that hold them.
//!
//! A name with any other word in it is not recognised, and its module stays as it is.

use crate::name::{is_number, leaf};

/// A block is named for what it is, last: `self_attn`, `block_sparse_moe`, `SelfAttention`.
#[rustfmt::skip]
const BLOCK_ENDINGS: &[&str] = &[
    "attn", "attention", "_att", "mlp", "mlps", "ffn", "feed_forward", "feedforward", "mixer",
    "mamba", "ssm", "moe", "expert", "experts",
];

/// The blocks that are named otherwise.
#[rustfmt::skip]
const BLOCKS: &[&str] = &[
    "self", "intermediate", "output", "layer", "albert_layers", "densereludense", "ff", "conv",
    "temporal_block", "mlp_block", "norm_attn_norm", "forget_gate",
];

/// The words of projections' names, besides symbols such as `q`, `kv`, `w1` and `wqkv`.
#[rustfmt::skip]
const WORDS: &[&str] = &[
    "proj", "linear", "lin", "dense", "net", "gate", "down", "out", "input", "output", "query",
    "key", "value", "with", "mqa", "index", "att", "attn", "ffn", "intermediate",
];

/// The projections that OPT, BART, OLMo and PyTorch put straight into a layer, with no block.
const BARE: &[&str] =
    &["fc", "linear", "ffn", "ffn_output", "att_proj", "attn_out", "ff_proj", "ff_out"];

/// The last projection of a block. Nothing else reads its input, so no engine fuses it.
#[rustfmt::skip]
const OUTPUTS: &[&str] = &[
    "o_proj", "out_proj", "output_proj", "down_proj", "c_proj", "proj", "o", "wo", "Wo", "wo_b",
    "o_b_proj", "wo_ud", "w2", "fc2", "fc_out", "lin2", "linear2", "linear_out", "out_lin", "to_out",
    "dense", "dense_4h_to_h", "output_linear", "attn_out", "ff_out", "ffn_output",
];

/// Whether a module's name within its layer is that of a projection of attention, an MLP, a
/// state-space mixer or an expert.
pub fn is_projection(path: &str) -> bool {
    let path = path.to_ascii_lowercase();
    let Some((blocks, name)) = path.rsplit_once('.') else { return BARE.contains(&stem(&path)) };
    let is_word = |word: &str| {
        let word = stem(word);
        word.len() <= 2 || word.chars().all(|c| "wqkvgz".contains(c)) || WORDS.contains(&word)
    };
    let has_letters = name.bytes().any(|byte| byte.is_ascii_lowercase());
    blocks.split('.').all(|part| is_number(part) || is_block(part))
        && has_letters
        && name.split('_').all(is_word)
}

/// Whether a part of a name is that of attention, an MLP, a state-space mixer or experts.
pub fn is_block(part: &str) -> bool {
    let part = stem(part).to_ascii_lowercase();
    BLOCKS.contains(&&*part) || BLOCK_ENDINGS.iter().any(|ending| part.ends_with(ending))
}

pub fn is_output_projection(module: &str) -> bool {
    OUTPUTS.contains(&leaf(module))
}

/// A word without its number: `fc` for `fc1`, and `expert` for `expert_3`.
fn stem(word: &str) -> &str {
    word.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_')
}

//! Decides which layers of a model are quantized, and which of them share a global scale.
//!
//! The rule sees only names and shapes, and is made to fail safe for a model that it has never met.
//! `mxcast convert` and the PyTorch functions both follow it. This crate is internal.

mod fusion;
mod name;
mod reason;
mod roles;
mod vocabulary;

pub use fusion::{fused, sharing_a_scale};
pub use name::{Place, bank_of, is_number, leaf};
pub use reason::Reason;
pub use roles::{Roles, is_held_as_floats, not_linear, special_part};
pub use vocabulary::is_block;

/// A module that has a weight. A stack of experts is described by its first expert.
#[derive(Clone, Copy, Debug)]
pub struct Module<'a> {
    /// Its dotted name, such as `model.layers.0.mlp.up_proj`.
    pub name: &'a str,
    /// The shape of its weight: outputs, then inputs.
    pub shape: &'a [usize],
}

/// What a model's config tells. All of it is optional.
#[derive(Clone, Debug, Default)]
pub struct Hints {
    /// The `model_type` of the language model, and that of the whole model.
    pub model_types: Vec<String>,
    /// The number of tokens.
    pub vocabulary: Option<usize>,
    /// The number of layers in the main stack.
    pub depth: Option<usize>,
    /// Whether `c_attn` and its like are GPT-2's `Conv1D`, which stores `[inputs, outputs]`.
    pub uses_conv1d: bool,
}

impl Hints {
    /// Whether the model has one of these types. A type stands for its `_text` too.
    pub fn is_any(&self, model_types: &[&str]) -> bool {
        self.model_types.iter().any(|own| model_types.contains(&own.trim_end_matches("_text")))
    }
}

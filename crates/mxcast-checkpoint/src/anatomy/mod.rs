//! What is known about the structure of stored models, beyond the rule in `mxcast-layers`.
//! Conversion and checking share it.

pub mod experts;
pub mod renaming;

use mxcast_layers::{Hints, leaf};

use crate::read::Model;

const CONV1D_MODELS: &[&str] = &["gpt2", "openai-gpt", "imagegpt", "clvp", "decision_transformer"];

/// What the router of a mixture of experts is called.
pub const ROUTERS: [&str; 2] = ["gate", "router"];

/// The heads that a checkpoint may leave out and that are not called `lm_head`, by model type.
const TIED_HEADS: [(&str, &str); 6] = [
    ("whisper", "proj_out"),
    ("moonshine", "proj_out"),
    ("biogpt", "output_projection"),
    ("trocr", "output_projection"),
    ("gpt_neox", "embed_out"),
    ("distilbert", "vocab_projector"),
];

/// What a model's config and tensors tell the rule.
pub fn hints(model: &Model) -> Hints {
    let mut hints = Hints {
        model_types: model.config.model_types().map(str::to_owned).collect(),
        vocabulary: model.config.size("vocab_size"),
        depth: model.config.size("num_hidden_layers"),
        uses_conv1d: false,
    };
    // Other families use Conv1D's names for true linears; a bias shows the output axis.
    let has_transposed_layer = model.tensors.iter().any(|tensor| {
        let ((module, part), shape) = (tensor.module_and_part(), &tensor.shape);
        part == "weight"
            && ["c_attn", "c_fc", "c_proj", "q_attn"].contains(&leaf(module))
            && tensor.float().is_some()
            && matches!(shape[..], [rows, cols] if rows != cols)
            && model.part(module, "bias").is_some_and(|bias| bias.shape == shape[1..])
    });
    hints.uses_conv1d = has_transposed_layer || hints.is_any(CONV1D_MODELS);
    hints
}

/// The name of the head, which a checkpoint leaves out when it is tied to the embedding.
pub fn head(hints: &Hints) -> &'static str {
    TIED_HEADS.iter().find(|(name, _)| hints.is_any(&[name])).map_or("lm_head", |(_, head)| head)
}

/// Whether a module is a router, which loaders read only as floats.
pub fn is_router(module: &str) -> bool {
    ROUTERS.contains(&leaf(module))
}

pub fn is_gpt_oss(hints: &Hints) -> bool {
    hints.is_any(&["gpt_oss"])
}

//! Why a module is not quantized.

use std::fmt;

macro_rules! reasons {
    ($($(#[$doc:meta])* $variant:ident: $name:literal, $text:literal;)+) => {
        /// Why a module stays as it is.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Reason { $($(#[$doc])* $variant,)+ }

        impl Reason {
            /// Its name in JSON.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }
        }

        impl fmt::Display for Reason {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $text,)+ })
            }
        }
    };
}

reasons! {
    /// It matches a pattern of the user's.
    Ignored: "ignored", "matches --ignore";
    /// Its rows are not whole blocks.
    Unaligned: "unaligned", "input size is not whole blocks";
    /// Engines fuse it with a module that stays.
    Sibling: "sibling", "fused with a layer that stays";
    /// It is not known to be a projection of attention, an MLP, a mixer or an expert.
    Unrecognised: "unrecognised", "not a known projection";
    /// It is not in the model's main stack of layers.
    Outside: "outside", "outside the main stack";
    /// Some engine holds it as floats, or multiplies by its weight itself.
    Floats: "floats", "engines need it as floats";
    /// No engine loads it in this format and layout.
    Unloadable: "unloadable", "no engine loads it in this format";
    /// It is stored as `[in, out]`, as in GPT-2.
    Conv1d: "conv1d", "Conv1D, stored transposed";
    /// It belongs to a vision or audio tower, or to its projector.
    Tower: "tower", "vision or audio tower";
    /// It belongs to the multi-token predictor.
    Draft: "draft", "multi-token predictor";
    /// It produces the model's output.
    Head: "head", "head";
    /// It is a table of embeddings.
    Embedding: "embedding", "embedding";
    /// It routes tokens to experts, or gates the heads of attention.
    Router: "router", "router or gate";
    /// It is a normalisation.
    Norm: "norm", "norm";
    /// Its weight is not a matrix of floats.
    NotLinear: "not_linear", "not a matrix of floats";
    /// It is a matrix that is no module's weight.
    Parameter: "parameter", "not a module's weight";
}

//! Mixtures of experts, and the splitting of 3-D expert tensors into ordinary linear layers.

use mxcast_layers::Hints;

use crate::Result;
use crate::error::refuse;
use crate::read::{Source, Tensor, Weight};

const GATE_UP: &str = "gate_up_proj";
const DOWN: &str = "down_proj";
const PROJECTIONS: [&str; 4] = [GATE_UP, "gate_proj", "up_proj", DOWN];

/// How a family lays out its stacked experts.
#[derive(Clone, Copy, PartialEq)]
enum Orientation {
    /// `[experts, out, in]`, with the gate's rows before the up projection's.
    Linear,
    /// `[experts, in, out]`, with the gate's columns first.
    Transposed,
    /// `[experts, in, out]`, with the gate on the even columns.
    Interleaved,
}

/// The orientations that each model type is known to be saved in.
#[rustfmt::skip]
const FAMILIES: &[(&[Orientation], &[&str])] = &[
    (&[Orientation::Linear], &[
        "mixtral", "olmoe", "qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "deepseek_v2",
        "deepseek_v3", "glm4_moe", "nemotron_h",
    ]),
    (&[Orientation::Transposed], &["llama4"]),
    (&[Orientation::Linear, Orientation::Transposed], &["qwen3_vl_moe"]),
    (&[Orientation::Interleaved], &["gpt_oss"]),
];

/// Where loaders keep the experts, if a tensor looks like a stack of them in any form.
pub fn loaders_bank(name: &str, shape: &[usize]) -> Option<String> {
    let (parent, leaf) = name.strip_suffix(".weight").unwrap_or(name).rsplit_once('.')?;
    let is_stack = matches!(*shape, [experts, rows, cols] if experts > 1 && rows.min(cols) >= 16)
        && !leaf.contains("conv");
    match parent.find(".experts") {
        // DBRX keeps all experts in one matrix.
        Some(start) if is_stack || (shape.len() == 2 && parent.ends_with(".experts.mlp")) => {
            Some(format!("{}.experts", &parent[..start]))
        }
        None if is_stack && (parent.contains("moe") || leaf.ends_with("_linear")) => {
            Some(format!("{parent}.experts"))
        }
        _ => (is_stack && name.contains("expert")).then(|| parent.to_owned()),
    }
}

/// A tensor that holds one projection, or its bias, for all experts of a layer.
pub struct Stack<'a> {
    pub tensor: &'a Tensor<'a>,
    whole: Weight<'a>,
    /// The module that holds the experts.
    pub bank: &'a str,
    pub projection: &'a str,
    pub is_bias: bool,
}

/// One expert's share of a [`Stack`]. A bias is a single column.
pub struct Slice<'a> {
    pub module: String,
    pub weight: Weight<'a>,
}

impl<'a> Stack<'a> {
    pub fn of(tensor: &'a Tensor<'a>) -> Option<Self> {
        let bias = ["_bias", ".bias"].iter().find_map(|end| tensor.name.strip_suffix(end));
        let name = bias.or(tensor.name.strip_suffix(".weight")).unwrap_or(&tensor.name);
        let ((bank, projection), whole) = (name.rsplit_once('.')?, tensor.values?);
        let is_stack = bank.ends_with(".experts")
            && PROJECTIONS.contains(&projection)
            && tensor.shape.len() == if bias.is_some() { 2 } else { 3 }
            && whole.len() > 0;
        is_stack.then_some(Self { tensor, whole, bank, projection, is_bias: bias.is_some() })
    }

    /// The linear layers in the stack, gate before up.
    fn leaves(&self) -> Vec<&'a str> {
        match self.projection {
            GATE_UP => vec!["gate_proj", "up_proj"],
            projection => vec![projection],
        }
    }

    /// The names that the slices have.
    pub fn modules(&self) -> impl Iterator<Item = String> {
        (0..self.tensor.shape[0]).flat_map(move |expert| {
            self.leaves().into_iter().map(move |leaf| format!("{}.{expert}.{leaf}", self.bank))
        })
    }

    /// All experts' weights, as `[experts, out, in]`.
    pub fn as_linear(&self, source: &Source, hints: &Hints) -> Result<Weight<'a>> {
        let is_linear = self.orientation(source, hints)? == Orientation::Linear;
        Ok(if is_linear { self.whole } else { self.whole.transposed() })
    }

    pub fn split(&self, source: &Source, hints: &Hints) -> Result<Vec<Slice<'a>>> {
        let (orientation, parts) = (self.orientation(source, hints)?, self.leaves().len());
        let expert = |index| match orientation {
            _ if self.is_bias => self.whole.rows(index, 1, 1).transposed(),
            Orientation::Linear => self.whole.matrix(index),
            _ => self.whole.matrix(index).transposed(),
        };
        let [outputs, _] = expert(0).shape;
        if !outputs.is_multiple_of(parts) {
            refuse!("{} has {outputs} outputs, which do not halve", self.tensor.name);
        }
        let rows = outputs / parts;
        let slices = self.modules().enumerate().map(|(index, module)| {
            let (matrix, part) = (expert(index / parts), index % parts);
            let weight = match orientation {
                Orientation::Interleaved => matrix.rows(part, parts, rows),
                _ => matrix.rows(part * rows, 1, rows),
            };
            Slice { module, weight }
        });
        Ok(slices.collect())
    }

    /// The one orientation that the bank's shapes and the config allow. A guess could go unnoticed
    /// until the model is served, so doubt is an error.
    fn orientation(&self, source: &Source, hints: &Hints) -> Result<Orientation> {
        let bank = self.bank;
        let shape = |projection: &str| {
            let module = format!("{bank}.{projection}");
            let tensor = source.get(&module).or_else(|| source.get(&(module + ".weight")))?;
            <[usize; 3]>::try_from(&tensor.shape[..]).ok()
        };
        let unknown = |why: String| {
            refuse!(
                "cannot tell the orientation of the experts in {bank}: {why}. Save the model with \
                 one tensor per expert, or pass --ignore experts to leave them as they are"
            )
        };
        let (up_name, parts) = if shape(GATE_UP).is_some() { (GATE_UP, 2) } else { ("up_proj", 1) };
        let (Some(up), Some(down)) = (shape(up_name), shape(DOWN)) else {
            return unknown(format!("it needs both {GATE_UP} (or up_proj) and {DOWN}"));
        };
        let hidden_size = source.model.config.size("hidden_size");
        let fits = |orientation: &Orientation| {
            let [[_, outputs, inputs], [_, hidden, inner]] = match orientation {
                Orientation::Linear => [up, down],
                _ => [up, down].map(|[experts, inputs, outputs]| [experts, outputs, inputs]),
            };
            (up[0], inputs, Some(outputs)) == (down[0], hidden, inner.checked_mul(parts))
                && hidden_size.is_none_or(|size| size == hidden)
        };
        let family = FAMILIES.iter().find(|(_, model_types)| hints.is_any(model_types));
        let all = [Orientation::Linear, Orientation::Transposed, Orientation::Interleaved];
        let allowed = family.map_or(&all[..=parts], |(orientations, _)| orientations);
        let shapes = format!("{up_name} {up:?} and {DOWN} {down:?}");
        let model_type = hints.model_types.first().map_or("none", String::as_str);
        match allowed.iter().copied().filter(fits).collect::<Vec<_>>()[..] {
            [] => unknown(format!("{shapes} fit no layout of this config (type {model_type})")),
            [orientation] => Ok(orientation),
            _ => unknown(format!("neither {shapes} nor the model type {model_type} settle it")),
        }
    }
}

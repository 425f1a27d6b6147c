//! A model as the plain tensors that it stands for, whether it is stored in floats, FP8 or FP4.

use std::collections::HashSet;

use super::quantized::{Flavour, Found};
use super::{INDEX, Model, Stored, Weight};
use crate::Result;
use crate::error::refuse;

/// The endings of tensors that only a quantized model has.
const QUANTIZED: [&str; 5] =
    [".weight_packed", ".weight_scale", ".weight_global_scale", ".qweight", ".gate_up_proj_blocks"];
/// The endings of tensors that change the meaning of a quantized weight in a way that is not read.
const UNREAD: [&str; 3] = [".weight_zero_point", ".weight_scale_2", ".pre_quant_scale"];
/// The endings of a quantized model's tensors that describe no weight, and are left behind.
#[rustfmt::skip]
const DROPPED: [&str; 9] = [
    "input_scale", "input_global_scale", "activation_scale", ".weight_shape", ".q_scale",
    ".k_scale", ".v_scale", ".kv_scale", "_scale_inv",
];

pub struct Source<'a> {
    pub model: &'a Model,
    /// Sorted by name.
    pub tensors: Vec<Tensor<'a>>,
    /// The scales of activations and of the key-value cache that the model has.
    pub dropped: Vec<&'a Stored>,
}

/// A tensor, with the name and shape that it has in a plain model.
pub struct Tensor<'a> {
    pub name: String,
    pub shape: Vec<usize>,
    /// Its values or its codes.
    pub stored: &'a Stored,
    /// `None` for integers and for `f64`.
    pub values: Option<Weight<'a>>,
}

impl Tensor<'_> {
    pub fn is_quantized(&self) -> bool {
        self.values.is_some_and(|values| values.encoding.is_some())
    }

    /// The module's name, if this is a module's weight.
    pub fn module(&self) -> Option<&str> {
        self.name.strip_suffix(".weight").or((self.name == "weight").then_some(""))
    }
}

impl<'a> Source<'a> {
    pub fn new(model: &'a Model) -> Result<Self> {
        if let Some((tensor, shard)) = model.absent.first() {
            let index = model.folder.join(INDEX);
            refuse!(
                "{} puts {tensor} in {shard}, which does not hold it: download the model again",
                index.display()
            );
        }
        let flavour = Flavour::of(model)?;
        let (mut tensors, mut scales, mut others) = (Vec::new(), HashSet::new(), Vec::new());
        for stored in &model.tensors {
            match flavour.as_ref().map(|flavour| flavour.decode(stored)).transpose()?.flatten() {
                Some(Found { tensor, companions }) => {
                    tensors.push(tensor);
                    scales.extend(companions.into_iter().map(|companion| &*companion.name));
                }
                None => others.push(stored),
            }
        }
        others.retain(|stored| !scales.contains(&*stored.name));
        let ends =
            |stored: &Stored, endings: &[&str]| endings.iter().any(|e| stored.name.ends_with(e));
        let is_unread =
            |s: &&&Stored| ends(s, &QUANTIZED) || (flavour.is_some() && ends(s, &UNREAD));
        if let Some(stored) = others.iter().find(is_unread) {
            return Flavour::unreadable(model, &format!("it has {}", stored.name));
        }
        let (dropped, plain): (Vec<_>, _) =
            others.into_iter().partition(|stored| flavour.is_some() && ends(stored, &DROPPED));
        for stored in plain {
            tensors.push(Self::plain(model, stored)?);
        }
        tensors.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        if let Some(pair) = tensors.windows(2).find(|pair| pair[0].name == pair[1].name) {
            refuse!("{} is stored twice, quantized and not: the model is damaged", pair[0].name);
        }
        Ok(Self { model, tensors, dropped })
    }

    fn plain(model: &Model, stored: &'a Stored) -> Result<Tensor<'a>> {
        let Stored { name, dtype, shape, .. } = stored;
        if stored.is_fp8() {
            refuse!(
                "{name} is FP8, which can be decoded only as a matrix with scales, such as \
                 {name}_scale_inv, and a quantization_config: start from the model in bf16"
            );
        } else if model.get(&format!("{name}_scale_inv")).is_some() {
            refuse!("{name} has FP8 scales, but is {dtype}: the model is damaged");
        }
        let values = Weight::of_floats(stored);
        Ok(Tensor { name: name.clone(), shape: shape.clone(), stored, values })
    }

    pub fn get(&self, name: &str) -> Option<&Tensor<'a>> {
        let index = self.tensors.binary_search_by(|tensor| tensor.name.as_str().cmp(name));
        index.ok().map(|index| &self.tensors[index])
    }
}

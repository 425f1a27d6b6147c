//! Puts experts back into stacks, for the families whose plain models have no other form.

use std::collections::{BTreeMap, HashSet};

use mxcast_layers::{Hints, bank_of};

use super::plan::Step;
use crate::read::{Source, Tensor, Weight};

/// Those that stack `[experts, out, in]`, and those that stack `[experts, in, out]`.
const LINEAR: &[&str] = &["gemma4", "qwen3_vl_moe"];
const TRANSPOSED: &[&str] = &["llama4"];

const STACKS: [(&str, &[&str]); 2] =
    [("gate_up_proj", &["gate_proj", "up_proj"]), ("down_proj", &["down_proj"])];

/// A step for each stack, and the names of the tensors that go into them.
pub fn steps<'a>(source: &'a Source<'a>, hints: &Hints) -> (Vec<Step<'a>>, HashSet<&'a str>) {
    let (mut steps, mut taken) = (Vec::new(), HashSet::new());
    let is_transposed = hints.is_any(TRANSPOSED);
    let mut banks = BTreeMap::<_, usize>::new();
    if is_transposed || hints.is_any(LINEAR) {
        let names = source.tensors.iter().filter_map(|tensor| bank_of(&tensor.name));
        names.for_each(|bank| *banks.entry(bank).or_default() += 1);
    }
    for (bank, tensors) in banks.into_iter().filter(|(_, tensors)| tensors % 3 == 0) {
        let experts = tensors / 3;
        let stacks = STACKS.map(|(_, leaves)| members(source, bank, experts, leaves));
        // A bank with anything else in it, such as biases, is left as it is.
        let [Some(up), Some(down)] = stacks else { continue };
        for ((stack, leaves), members) in STACKS.into_iter().zip([up, down]) {
            taken.extend(members.iter().map(|(tensor, _)| &*tensor.name));
            let [rows, cols] = members[0].1.shape;
            let (outputs, weights) =
                (leaves.len() * rows, members.iter().map(|(_, weight)| *weight));
            let (shape, across, weights) = match is_transposed {
                true => (
                    [experts, cols, outputs],
                    leaves.len(),
                    weights.map(Weight::transposed).collect(),
                ),
                false => ([experts, outputs, cols], 1, weights.collect()),
            };
            steps.push(Step::Stack { name: format!("{bank}.{stack}"), shape, across, weights });
        }
    }
    (steps, taken)
}

/// The weights of one stack in its order, if they are all there and have one shape.
fn members<'a>(
    source: &'a Source<'a>,
    bank: &str,
    experts: usize,
    leaves: &[&str],
) -> Option<Vec<(&'a Tensor<'a>, Weight<'a>)>> {
    let names = (0..experts)
        .flat_map(|e| leaves.iter().map(move |leaf| format!("{bank}.{e}.{leaf}.weight")));
    let tensors: Vec<_> = names.map(|name| source.get(&name)).collect::<Option<_>>()?;
    let shape = &tensors.first()?.shape;
    let fits = |tensor: &Tensor| tensor.shape == *shape && shape.len() == 2 && !shape.contains(&0);
    tensors.iter().map(|&tensor| Some((tensor, tensor.values.filter(|_| fits(tensor))?))).collect()
}

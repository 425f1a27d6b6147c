//! Running requests, with the core's errors in the words of the header.

use mxcast::{Error, Request, Result, Stream};
use mxcast_core::Refusal;
use mxcast_core::job::Plan;

use super::Operand;
use crate::handles::Slot;

/// The arguments that play the parts that the core's errors name.
#[derive(Clone, Copy, Default)]
pub struct Roles<'a> {
    /// The tensors that the core knows by a name of its own, such as `x` or `out`.
    pub values: [Option<(&'static str, &'a Operand)>; 3],
    /// The tensor whose data, scales, amaxes and sizes the request has.
    pub quantized: Option<&'a Operand>,
}

/// The core's options, as C spells them.
const OPTIONS: [(&str, &str); 10] = [
    ("noop", "the noop tensor"),
    ("compute_amax", "mxcast_set_compute_amax"),
    ("search", "mxcast_set_search"),
    ("rng", "kNVTEQuantizationConfigRNGState"),
    ("four_over_six", "kNVTEQuantizationConfigNVFP44Over6Mode"),
    ("block_2d", "kNVTEQuantizationConfigNVFP42DQuantization"),
    ("row_scaled", "kNVTERowScaledNVFP4"),
    ("scale_bound", "kNVTENVFP4E4M3Max"),
    ("group_align", "mxcast_set_group_align"),
    ("group_columns", "kNVTEGroupedLastDims"),
];

impl Roles<'_> {
    /// What the header calls the thing that the core calls `word`.
    fn c_name(&self, word: &str) -> Option<String> {
        let value = |word| self.values.iter().flatten().find(|(name, _)| *name == word);
        if let Some((_, operand)) = value(word) {
            return Some(operand.name.to_string());
        }
        // A call with several quantized tensors names their parts like `w.scale`.
        let (quantized, word) = match word.split_once('.') {
            Some((owner, part)) => (Some(value(owner)?.1), part),
            None => (self.quantized, word),
        };
        let slot = match word {
            "data" => Slot::RowwiseData,
            "scale" => Slot::RowwiseScaleInv,
            "amax" => Slot::Amax,
            "columnwise_data" => Slot::ColumnwiseData,
            "columnwise_scale" => Slot::ColumnwiseScaleInv,
            "columnwise_amax" => Slot::ColumnwiseAmax,
            "group_sizes" => return Some("kNVTEGroupedFirstDims".into()),
            _ => return OPTIONS.iter().find(|(name, _)| *name == word).map(|(_, c)| (*c).into()),
        };
        Some(quantized?.label(slot).to_string())
    }

    /// The core's `refusal` in the words of the header.
    pub fn spell(&self, refusal: Refusal) -> Error {
        refusal.spell(|name| self.c_name(name))
    }

    /// Validates `request`, and returns its plan.
    pub fn plan<'a>(&self, request: &impl Request<'a>) -> Result<Plan<'a>> {
        let mut plan = Plan::default();
        request.plan(&mut plan).map_err(|refusal| self.spell(refusal))?;
        Ok(plan)
    }

    /// Why `request` failed. The dispatcher's `error` has Python's names, so a request that was
    /// refused is validated once more, which writes nothing.
    #[cold]
    fn explain<'a>(&self, request: &impl Request<'a>, error: Error) -> Error {
        self.plan(request).err().unwrap_or(error)
    }
}

/// Runs one request.
#[inline(always)]
pub fn run<'a>(request: &impl Request<'a>, roles: &Roles, stream: impl Into<Stream>) -> Result<()> {
    #[cfg(feature = "tvm-ffi")]
    if mxcast::jit_enabled() {
        mxcast_tvm::install();
    }
    mxcast::run(request, stream.into()).map_err(|error| roles.explain(request, error))
}

/// Runs requests in order, once all have proved valid and on one device.
pub fn run_all<'a>(
    requests: &[(impl Request<'a>, Roles)],
    stream: impl Into<Stream>,
) -> Result<()> {
    let mut first = None;
    for (index, (request, roles)) in requests.iter().enumerate() {
        let plan = roles.plan(request)?;
        if plan.jobs().next().is_some() {
            let (other, device) = *first.get_or_insert((index, plan.device()));
            if plan.device() != device {
                let rule = format_args!("member {other} is on {device}, and a call has one device");
                let found = format_args!("on {}", plan.device());
                return Err(Error::value(format_args!("member {index}"), found, rule));
            }
        }
    }
    let stream = stream.into();
    requests.iter().try_for_each(|(request, roles)| run(request, roles, stream))
}

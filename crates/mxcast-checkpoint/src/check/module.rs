//! The tensors of one quantized module, and the checks of their types and shapes.

use safetensors::Dtype;

use super::declared::Group;
use super::structure::QUANTIZED_ENDINGS;
use super::{Fault, FaultKind};
use crate::Result;
use crate::read::{Model, Stored};
use crate::scheme::{GlobalScale, Layout, Scheme};

/// The most experts that a stacked tensor is believed to hold.
const MAX_STACK: usize = 1 << 16;

/// The tensors of a quantized module, with types and shapes that fit each other.
pub struct Tensors<'a> {
    pub module: &'a str,
    pub scheme: Scheme,
    pub data: &'a Stored,
    /// The weight's shape, unpacked.
    pub shape: Vec<usize>,
    pub scales: &'a Stored,
    /// NVFP4's: one, or one for each expert of a stack.
    pub global_scales: Vec<f32>,
    /// Those of the activations, if the config asks for them and they are usable.
    pub input_scales: Vec<f32>,
}

/// Looks up the parts of a module by their endings, and records what is wrong with them.
struct Parts<'a, 'f> {
    model: &'a Model,
    module: &'a str,
    faults: &'f mut Vec<Fault>,
}

impl<'a> Parts<'a, '_> {
    fn find(&self, part: &str) -> Option<&'a Stored> {
        self.model.get(&format!("{}{part}", self.module))
    }

    fn report(&mut self, kind: FaultKind, part: &str, message: impl Into<String>) {
        self.faults.push(Fault::new(kind, format!("{}{part}", self.module), message));
    }

    /// The part, if it is there and has the type and a shape that `rule` describes.
    fn get(
        &mut self,
        part: &str,
        dtype: Dtype,
        fits: impl Fn(&Stored) -> bool,
        rule: &str,
    ) -> Option<&'a Stored> {
        let tensor = self.find(part);
        match tensor {
            Some(tensor) if tensor.dtype == dtype && fits(tensor) => return Some(tensor),
            Some(Stored { dtype: found, shape, .. }) => {
                let message = format!("is {found} {shape:?}, but must be {dtype} {rule}");
                self.report(FaultKind::Misshapen, part, message);
            }
            None => self.report(FaultKind::Missing, part, "is missing"),
        }
        None
    }

    /// The values of a global scale, if they are usable.
    fn global_scales(&mut self, part: &str, experts: usize) -> Result<Option<Vec<f32>>> {
        let fits = |tensor: &Stored| [1, experts.clamp(1, MAX_STACK)].contains(&tensor.len());
        let Some(tensor) = self.get(part, Dtype::F32, fits, "[1]") else { return Ok(None) };
        let mut values = vec![0.0_f32; tensor.len()];
        tensor.read(0, bytemuck::cast_slice_mut(&mut values))?;
        let Some(bad) = values.iter().find(|value| !(value.is_finite() && **value > 0.0)) else {
            return Ok(Some(values));
        };
        self.report(
            FaultKind::BadValue,
            part,
            format!("is {bad}, but must be positive and finite"),
        );
        Ok(None)
    }
}

impl<'a> Tensors<'a> {
    pub fn find(
        model: &'a Model,
        module: &'a str,
        group: &Group,
        faults: &mut Vec<Fault>,
    ) -> Result<Option<Self>> {
        let Some(scheme) = group.scheme else { return Ok(None) };
        let (format, parts) = (scheme.format, &mut Parts { model, module, faults });
        let [global, input] = scheme.global_scales();
        for part in QUANTIZED_ENDINGS.into_iter().chain([".weight"]) {
            let belongs = [scheme.data(), scheme.scale()].contains(&part)
                || (part == global && scheme.has_global_scale());
            if !belongs && parts.find(part).is_some() {
                parts.report(FaultKind::Unexpected, part, format!("has no place in {format}"));
            }
        }

        let block_bytes = format.data_bytes(format.block_size());
        let shape_of_scales = |data: &Stored| match (scheme.layout, &data.shape[..]) {
            _ if data.bytes == 0 => None,
            (Layout::GptOss, &[experts, rows, blocks, bytes]) => {
                (bytes == block_bytes).then(|| vec![experts, rows, blocks])
            }
            (Layout::GptOss, _) => None,
            (_, [outer @ .., bytes])
                if (1..=2).contains(&outer.len()) && bytes % block_bytes == 0 =>
            {
                Some([outer, &[bytes / block_bytes]].concat())
            }
            _ => None,
        };
        let rule = match scheme.layout {
            Layout::GptOss => format!("[experts, rows, blocks, {block_bytes}]"),
            _ => format!("[rows, a multiple of {block_bytes}]"),
        };
        let data =
            parts.get(scheme.data(), scheme.data_dtype(), |t| shape_of_scales(t).is_some(), &rule);
        let Some((data, mut shape)) = data.zip(data.and_then(shape_of_scales)) else {
            return Ok(None);
        };
        let fits = |tensor: &Stored| tensor.shape == shape;
        let scales = parts.get(scheme.scale(), scheme.scale_dtype(), fits, &format!("{shape:?}"));

        let experts = if let [experts, _, _] = shape[..] { experts } else { 1 };
        let mut input_scales = Vec::new();
        if group.needs_input_scale && parts.find(input).is_none() {
            let message = "is missing, but the config quantizes activations, which needs it";
            parts.report(FaultKind::ActivationScale, input, message);
        } else if group.needs_input_scale {
            input_scales = parts.global_scales(input, experts)?.unwrap_or_default();
        }
        let global_scales = match scheme.has_global_scale() {
            true => parts.global_scales(global, experts)?,
            false => Some(Vec::new()),
        };
        *shape.last_mut().expect("it is a matrix") *= format.block_size();
        let (Some(scales), Some(global_scales)) = (scales, global_scales) else { return Ok(None) };
        Ok(Some(Self { module, scheme, data, shape, scales, global_scales, input_scales }))
    }

    /// The global scale of the first matrix, if the format has one.
    pub fn global_scale(&self) -> Option<GlobalScale> {
        let divides = self.scheme.global_scale_divides();
        self.global_scales.first().map(|&value| GlobalScale { value, divides })
    }
}

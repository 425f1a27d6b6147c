//! The checks of one quantized module: its tensors' types and shapes, then their values.

use mxcast::DType;
use mxcast_core::Scaling;
use mxcast_core::minifloat::E4M3;
use safetensors::Dtype;

use super::declared::Group;
use super::{Fault, FaultKind};
use crate::codec::Codes;
use crate::read::{Model, Stored, Weight, Window};
use crate::scheme::{GLOBAL_SCALE, INPUT_SCALE, PACKED, SCALE, Scheme, WEIGHT};
use crate::workers::Meter;
use crate::{Distortion, Layer, Result};

/// The most experts that a stacked tensor is believed to hold.
const MAX_STACK: usize = 1 << 16;

/// The tensors of a quantized module, with types and shapes that fit each other.
pub struct Tensors<'a> {
    pub module: &'a str,
    pub scheme: &'static Scheme,
    pub data: &'a Stored,
    /// The weight's shape, unpacked.
    pub shape: Vec<usize>,
    scales: &'a Stored,
    /// NVFP4's: one, or one for each expert of a stack.
    pub global_scales: Vec<f32>,
}

#[derive(Default)]
pub struct Scratch {
    window: Window,
    codes: Codes,
}

/// Looks up the parts of a module, and records what is wrong with them.
struct Parts<'a, 'f> {
    model: &'a Model,
    module: &'a str,
    faults: &'f mut Vec<Fault>,
}

impl<'a> Parts<'a, '_> {
    fn report(&mut self, kind: FaultKind, part: &str, message: impl Into<String>) {
        self.faults.push(Fault::new(kind, format!("{}.{part}", self.module), message));
    }

    /// The part, if it is there and has the type and a shape that `rule` describes.
    fn get(
        &mut self,
        part: &str,
        dtype: Dtype,
        fits: impl Fn(&Stored) -> bool,
        rule: &str,
    ) -> Option<&'a Stored> {
        let tensor = self.model.part(self.module, part);
        match tensor {
            Some(tensor) if tensor.dtype == dtype && fits(tensor) => return Some(tensor),
            Some(Stored { dtype: found, shape, .. }) => {
                let message = format!("is {found} {shape:?}, but must be {dtype} {rule}");
                self.report(FaultKind::Misshapen, part, message);
            }
            None if part == INPUT_SCALE => {
                let message = "is missing, but the config quantizes activations, which needs it";
                self.report(FaultKind::ActivationScale, part, message);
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
        let strays = [WEIGHT, PACKED, GLOBAL_SCALE].into_iter().filter(|&part| {
            let belongs =
                part == scheme.data || (part == GLOBAL_SCALE && scheme.has_global_scale());
            !belongs && model.part(module, part).is_some()
        });
        for part in strays {
            parts.report(FaultKind::Unexpected, part, format!("has no place in {format}"));
        }

        let block_bytes = format.data_bytes(format.block_size());
        let is_blocks = |tensor: &Stored| {
            matches!(tensor.shape[..], [_, cols] | [_, _, cols] if cols % block_bytes == 0)
                && tensor.bytes > 0
        };
        let rule = format!("[rows, a multiple of {block_bytes}]");
        let Some(data) = parts.get(scheme.data, scheme.data_dtype, is_blocks, &rule) else {
            return Ok(None);
        };
        let (outer, bytes) = data.shape.split_at(data.shape.len() - 1);
        let blocks = bytes[0] / block_bytes;
        let scale_shape = [outer, &[blocks]].concat();
        let fits = |tensor: &Stored| tensor.shape == scale_shape;
        let scales = parts.get(SCALE, scheme.scale_dtype, fits, &format!("{scale_shape:?}"));

        let experts = if let [experts, _] = *outer { experts } else { 1 };
        if group.needs_input_scale {
            parts.global_scales(INPUT_SCALE, experts)?;
        }
        let global_scales = match scheme.has_global_scale() {
            true => parts.global_scales(GLOBAL_SCALE, experts)?,
            false => Some(Vec::new()),
        };
        let shape = [outer, &[blocks * format.block_size()]].concat();
        let (Some(scales), Some(global_scales)) = (scales, global_scales) else { return Ok(None) };
        Ok(Some(Self { module, scheme, data, shape, scales, global_scales }))
    }

    /// Reads the values, and compares them with those of an `original` of the same shape.
    pub fn scan(
        &self,
        original: Option<&Weight>,
        meter: &Meter,
        scratch: &mut Scratch,
    ) -> Result<(Layer, Vec<Fault>)> {
        let format = self.scheme.format;
        let is_nan = |code: u8| code & !E4M3.sign == E4M3.nan_code;
        let bytes = &mut scratch.codes.data;
        let mut faults = Vec::new();
        match format.scaling() {
            Scaling::PowerOfTwo(_) => {
                faults.extend(find_bad(self.scales, bytes, |code| code == u8::MAX, "NaN scale")?);
            }
            Scaling::TwoLevel => {
                faults.extend(find_bad(self.scales, bytes, is_nan, "NaN scale")?);
                let is_negative = |code| code > E4M3.sign && !is_nan(code);
                faults.extend(find_bad(self.scales, bytes, is_negative, "negative scale")?);
            }
        }
        if format.element_dtype() == DType::E4M3 {
            faults.extend(find_bad(self.data, bytes, is_nan, "NaN element")?);
        }

        let original = original.filter(|_| faults.is_empty());
        let error = original.map(|weight| self.compare(weight, meter, scratch)).transpose()?;
        match error {
            Some(error) if error.exceeds(self.scheme.error_limit) => {
                let (percent, limit) = (100.0 * error.relative(), 100.0 * self.scheme.error_limit);
                let message = format!(
                    "differs from the source by {percent:.1}%; {format} explains at most {limit:.0}%"
                );
                faults.push(Fault::new(FaultKind::Mismatch, self.module, message));
            }
            Some(_) => {}
            None => meter.advance(self.data.bytes)?,
        }
        Ok((Layer { name: self.module.to_owned(), shape: self.shape.clone(), error }, faults))
    }

    fn compare(&self, weight: &Weight, meter: &Meter, scratch: &mut Scratch) -> Result<Distortion> {
        let (format, Scratch { window, codes }) = (self.scheme.format, scratch);
        let mut error = Distortion::default();
        for range in weight.windows() {
            codes.resize(format, range.len());
            self.data.read(format.data_bytes(range.start), &mut codes.data)?;
            self.scales.read(range.start / format.block_size(), &mut codes.scales)?;
            let global_scale = self.global_scales.first().copied();
            error += codes.distortion(weight.read(range, window)?, format, global_scale)?;
            meter.advance(codes.data.len())?;
        }
        Ok(error)
    }
}

/// Counts the bad codes in a tensor of bytes, and locates the first.
fn find_bad(
    tensor: &Stored,
    bytes: &mut Vec<u8>,
    is_bad: impl Fn(u8) -> bool,
    what: &str,
) -> Result<Option<Fault>> {
    let (mut count, mut first) = (0, None);
    for range in tensor.byte_windows() {
        bytes.resize(range.len(), 0);
        tensor.read(range.start, bytes)?;
        if bytes.iter().fold(false, |any, &code| any | is_bad(code)) {
            let mut bad = range.zip(&*bytes).filter(|&(_, &code)| is_bad(code)).peekable();
            first = first.or(bad.peek().map(|&(index, _)| index));
            count += bad.count();
        }
    }
    Ok(first.zip(tensor.shape.last()).map(|(index, cols)| {
        let (row, col, plural) = (index / cols, index % cols, if count == 1 { "" } else { "s" });
        let message = format!("has {count} {what}{plural}, first at [{row}, {col}]");
        Fault::new(FaultKind::BadValue, &tensor.name, message)
    }))
}

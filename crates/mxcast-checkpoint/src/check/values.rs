//! The checks of stored values: bad codes, holes left by a download, and distance from the source.

use mxcast::{DType, Format, Recipe};
use mxcast_core::Scaling;
use mxcast_core::minifloat::E4M3;
use mxcast_layers::{Hints, Module, Reason, leaf, not_linear, special_part};

use super::declared::Declared;
use super::module::Tensors;
use super::{Fault, FaultKind, Verdict};
use crate::codec::{self, Codes};
use crate::read::{Stored, Weight, Window};
use crate::scheme::GlobalScale;
use crate::workers::{self, Meter};
use crate::{Distortion, Layer, Result};

/// How many elements are read at once, and how many zeros in a row can count as a hole.
const WINDOW: usize = 1 << 18;
const HOLE: usize = 1 << 10;

/// The E8M0 code of 2^-63. The scales of trained weights are far above it.
const ORDINARY_SCALE: u8 = 64;

/// No trained weight is this large. Under a reciprocal global scale, all of them seem to be.
const LARGEST_WEIGHT: f32 = 65504.0;

/// An error this many times that of the median layer is suspect. It is a fault if it is also this
/// many times what rounding the layer's own weights gives.
const OVER_PEERS: f64 = 1.5;

const CACHE_SCALES: [&str; 4] = ["q_scale", "k_scale", "v_scale", "kv_scale"];

#[derive(Default)]
pub struct Scratch {
    window: Window,
    codes: Codes,
}

/// What the values of one quantized module showed.
pub struct Scan {
    pub layer: Layer,
    pub faults: Vec<Fault>,
    pub warning: Option<String>,
    /// Whether it decodes to zeros alone.
    is_zero: bool,
}

/// Where a quantized module has zeros that a download may have left.
struct Zeros {
    is_whole_layer: bool,
    /// The first row with a hole in the elements.
    in_data: Option<usize>,
    /// The first row with a hole in the scales.
    in_scales: Option<usize>,
}

impl Tensors<'_> {
    /// Reads the values, and compares them with those of an `original` of the same shape.
    pub fn scan(
        &self,
        original: Option<&Weight>,
        meter: &Meter,
        scratch: &mut Scratch,
    ) -> Result<Scan> {
        let mut faults = self.bad_codes(&mut scratch.codes.data)?;
        let zeros = self.zeros(&mut scratch.codes)?;
        let hole = zeros.in_data.map(|row| {
            let message =
                format!("has zeros from row {row} where its scales have values: download it again");
            Fault::new(FaultKind::BadValue, &self.data.name, message)
        });
        let original = original.filter(|_| faults.is_empty());
        let error = original.map(|weight| self.compare(weight, meter, scratch)).transpose()?;
        match error {
            Some(error) if error.exceeds(self.scheme.error_limit()) => {
                let (percent, limit) =
                    (100.0 * error.relative(), 100.0 * self.scheme.error_limit());
                let format = self.scheme.format;
                let message = format!(
                    "differs from the source by {percent:.1}%; {format} explains at most {limit:.0}%"
                );
                faults.push(Fault::new(FaultKind::Mismatch, self.module, message));
            }
            Some(_) => faults.extend(hole),
            None => {
                faults.extend(hole.into_iter().chain(self.reciprocal()));
                meter.advance(self.data.bytes)?;
            }
        }
        // The weights of dead neurons can decay so far that a cast gives the very same bytes.
        let warning = zeros.in_scales.filter(|_| faults.is_empty()).map(|row| {
            format!(
                "{} has zeros from row {row} where its elements have values: unless those weights \
                 are below 1e-35, download it again",
                self.scales.name
            )
        });
        let layer = Layer { name: self.module.to_owned(), shape: self.shape.clone(), error };
        Ok(Scan { layer, faults, warning, is_zero: zeros.is_whole_layer })
    }

    fn bad_codes(&self, bytes: &mut Vec<u8>) -> Result<Vec<Fault>> {
        let is_nan = |code: u8| code & !E4M3.sign == E4M3.nan_code;
        let mut faults = Vec::new();
        match self.scheme.format.scaling() {
            Scaling::PowerOfTwo(_) => {
                faults.extend(find_bad(self.scales, bytes, |code| code == u8::MAX, "NaN scale")?);
            }
            Scaling::TwoLevel => {
                faults.extend(find_bad(self.scales, bytes, is_nan, "NaN scale")?);
                let is_negative = |code| code > E4M3.sign && !is_nan(code);
                faults.extend(find_bad(self.scales, bytes, is_negative, "negative scale")?);
            }
        }
        if self.scheme.format.element_dtype() == DType::E4M3 {
            faults.extend(find_bad(self.data, bytes, is_nan, "NaN element")?);
        }
        Ok(faults)
    }

    /// Blocks that really are zero all have the same scale, so zeros under scales that vary were
    /// written by something else. Scales of zero over elements that need a scale are suspect too.
    fn zeros(&self, codes: &mut Codes) -> Result<Zeros> {
        let format = self.scheme.format;
        let is_zero = |bytes: &[u8]| bytes.iter().fold(0, |any, byte| any | byte) == 0;
        let (mut no_data, mut largest_scale, mut in_data, mut in_scales) = (true, 0, None, None);
        for range in workers::windows(self.shape.iter().product(), WINDOW) {
            codes.read(format, [self.data, self.scales], range.clone())?;
            no_data = no_data && is_zero(&codes.data);
            largest_scale = codes.scales.iter().copied().fold(largest_scale, u8::max);
            let data = codes.data.chunks(format.data_bytes(HOLE));
            let runs = data.zip(codes.scales.chunks(HOLE / format.block_size()));
            for (run, (data, scales)) in runs.enumerate() {
                let row = || (range.start + run * HOLE) / self.shape[self.shape.len() - 1];
                if data[0] == 0 && is_zero(data) && scales.iter().any(|&scale| scale != scales[0]) {
                    in_data.get_or_insert_with(row);
                } else if scales[0] == 0
                    && data.len() == format.data_bytes(HOLE)
                    && is_zero(scales)
                    && data.iter().any(|&byte| needs_a_scale(format, byte))
                {
                    in_scales.get_or_insert_with(row);
                }
            }
        }
        let ordinary = if format == Format::Nvfp4 { 1 } else { ORDINARY_SCALE };
        Ok(Zeros {
            is_whole_layer: no_data || largest_scale == 0,
            in_data: in_data.filter(|_| !no_data),
            in_scales: in_scales.filter(|_| largest_scale >= ordinary),
        })
    }

    fn reciprocal(&self) -> Option<Fault> {
        let range = Recipe::new(self.scheme.format).range();
        let scale = self.global_scale().filter(|scale| scale.apply(range) > LARGEST_WEIGHT)?;
        let message = format!(
            "is {}, which makes weights as large as {:.1e}: it looks like the reciprocal of what {} stores",
            scale.value,
            scale.apply(range),
            self.scheme.layout,
        );
        let name = format!("{}{}", self.module, self.scheme.global_scales()[0]);
        Some(Fault::new(FaultKind::BadValue, name, message))
    }

    fn compare(&self, weight: &Weight, meter: &Meter, scratch: &mut Scratch) -> Result<Distortion> {
        let (format, Scratch { window, codes }) = (self.scheme.format, scratch);
        let mut error = Distortion::default();
        for range in weight.windows() {
            codes.read(format, [self.data, self.scales], range.clone())?;
            error += codes.distortion(weight.read(range, window)?, format, self.global_scale())?;
            meter.advance(codes.data.len())?;
        }
        Ok(error)
    }

    /// The error of a plain cast of `weight` under this module's global scale.
    fn error_of_rounding(&self, weight: &Weight, scratch: &mut Scratch) -> Result<Distortion> {
        let (recipe, Scratch { window, codes }) = (Recipe::new(self.scheme.format), scratch);
        let mut amax = None;
        if let Some(scale) = self.global_scale() {
            // A global scale that is too large would clip the weights, and so excuse itself.
            let own = weight.windows().map(|range| weight.amax(range, window));
            let own = own.collect::<Result<Vec<_>>>()?.into_iter();
            amax = Some(own.fold(scale.apply(recipe.range()), f32::max).min(f32::MAX));
        }
        let scale =
            amax.map(|amax| GlobalScale { value: codec::gain(&recipe, amax), divides: true });
        let errors = weight.windows().map(|range| {
            let values = weight.read(range, window)?;
            codes.encode(values, &recipe, amax)?;
            codes.distortion(values, recipe.format, scale)
        });
        errors.sum()
    }
}

/// Whether a byte of elements is other than what a cast gives for weights too small for any scale.
/// Those become zeros of either sign, or in NVFP4, which divides them by zero, ±6.
fn needs_a_scale(format: Format, byte: u8) -> bool {
    let magnitudes = [byte & 7, byte >> 4 & 7];
    match format {
        Format::Nvfp4 => magnitudes.iter().any(|magnitude| (1..7).contains(magnitude)),
        Format::Mxfp4 => magnitudes != [0, 0],
        _ => byte & !E4M3.sign != 0,
    }
}

/// Judges each layer by the others. `scans` and `originals` follow the order of `modules`.
pub fn compare_with_peers(
    modules: &[&Tensors],
    scans: &[Scan],
    originals: &[Option<&Weight>],
    verdict: &mut Verdict,
) -> Result<()> {
    let median = |format| {
        let peers = modules.iter().zip(scans).filter(|(peer, _)| peer.scheme.format == format);
        let mut errors: Vec<_> =
            peers.filter_map(|(_, scan)| Some(scan.layer.error?.relative())).collect();
        errors.sort_unstable_by(f64::total_cmp);
        (format, errors.get(errors.len().saturating_sub(1) / 2).copied().unwrap_or(0.0))
    };
    let medians = crate::scheme::FORMATS.map(median);
    let all_are_zero = scans.iter().all(|scan| scan.is_zero);
    let sound = (0..modules.len()).filter(|&index| scans[index].faults.is_empty());
    let faults = workers::map(&sound.collect::<Vec<_>>(), |&index, scratch| {
        let (tensors, Scan { layer, is_zero, .. }) = (modules[index], &scans[index]);
        let Some((error, original)) = layer.error.zip(originals[index]) else {
            let message = "is all zeros, unlike other layers: download it again, or compare it with --against";
            return Ok((*is_zero && !all_are_zero)
                .then(|| Fault::new(FaultKind::BadValue, &layer.name, message)));
        };
        let peers = medians
            .iter()
            .find(|(format, _)| *format == tensors.scheme.format)
            .map_or(0.0, |m| m.1);
        if !error.exceeds(OVER_PEERS * peers)
            || !error.exceeds(
                OVER_PEERS * tensors.error_of_rounding(original, scratch)?.relative().max(1e-6),
            )
        {
            return Ok(None);
        }
        let [own, peers] = [error.relative(), peers].map(|error| 100.0 * error);
        let message =
            format!("differs from the source by {own:.1}%, and the median layer by {peers:.1}%");
        Ok(Some(Fault::new(FaultKind::Mismatch, &layer.name, message)))
    })?;
    verdict.faults.extend(faults.into_iter().flatten());
    if all_are_zero && scans.iter().any(|scan| scan.layer.error.is_none()) {
        let warning = "every quantized layer is all zeros: was the download finished?";
        verdict.warnings.push(warning.to_owned());
    }
    for Scan { layer, .. } in scans.iter().filter(|_| !all_are_zero) {
        if layer.error.is_some_and(|error| error.original_is_zero()) {
            verdict.warnings.push(format!(
                "{} is all zeros in the source: was its download finished?",
                layer.name
            ));
        }
    }
    Ok(())
}

/// Whether [`check_floats`] has a rule for a tensor.
pub fn has_rule_for_floats(tensor: &Stored) -> bool {
    tensor.float().is_some() && (tensor.is_parameter() || is_cache_scale(tensor))
}

fn is_cache_scale(tensor: &Stored) -> bool {
    CACHE_SCALES.contains(&tensor.module_and_part().1)
}

/// Whether a tensor is the head or the embedding of the tokens.
fn is_table_of_tokens(tensor: &Stored, hints: &Hints) -> bool {
    let ((name, part), shape) = (tensor.module_and_part(), &tensor.shape[..]);
    part == "weight"
        && matches!(*shape, [rows, _] if rows >= hints.vocabulary.unwrap_or(1))
        && (special_part(leaf(name)) == Some(Reason::Head)
            || not_linear(&Module { name, shape }, hints) == Some(Reason::Embedding))
}

/// Parameters that are not quantized must be finite, and the scales of the cache positive too.
pub fn check_floats(
    tensors: &[&Stored],
    hints: &Hints,
    declared: &Declared,
    meter: &Meter,
    verdict: &mut Verdict,
) -> Result<()> {
    let scans = workers::map(tensors, |tensor, window| {
        // Some models have learned vectors of the same names, which may have any sign.
        let is_scale = is_cache_scale(tensor)
            && (declared.needs_cache_scales || tensor.shape.iter().all(|&size| size == 1));
        scan_floats(tensor, is_scale, meter, window)
    })?;
    for (tensor, (problem, is_zero)) in tensors.iter().zip(scans) {
        let name = &tensor.name;
        verdict.faults.extend(problem.map(|text| Fault::new(FaultKind::BadValue, name, text)));
        if is_zero && is_table_of_tokens(tensor, hints) {
            verdict.warnings.push(format!("{name} is all zeros: was the download finished?"));
        }
    }
    Ok(())
}

/// What is wrong with a tensor of floats, and whether it is all zeros.
fn scan_floats(
    tensor: &Stored,
    is_scale: bool,
    meter: &Meter,
    window: &mut Window,
) -> Result<(Option<String>, bool)> {
    let Some(weight) = Weight::of_floats(tensor) else { return Ok((None, false)) };
    let mut is_zero = !is_scale;
    for range in weight.windows() {
        meter.advance(weight.stored_bytes(range.len()))?;
        let problem = if is_scale {
            let bad = weight.read(range, window)?.iter().find(|v| !(v.is_finite() && **v > 0.0));
            bad.map(|bad| format!("is {bad}, but must be positive and finite"))
        } else {
            let amax = weight.amax(range, window)?;
            is_zero &= amax == 0.0;
            (!amax.is_finite()).then(|| "holds NaN or Inf".to_owned())
        };
        if problem.is_some() {
            return Ok((problem, false));
        }
    }
    Ok((None, is_zero))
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

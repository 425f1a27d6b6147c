//! `NVTEQuantizationConfig`: the options of a cast that its output tensor does not carry.

use std::ffi::{c_int, c_void};

use mxcast::{ActivationParameters, Error, ErrorMetric, Result, ScaleRounding};

use super::TensorHandle;
use super::pool::{Handle, object};
use crate::pointers::{Payload, Text, Written};

pub type ConfigHandle = Handle<CastOptions>;

const FORCE_POW2_SCALES: c_int = 0;
const AMAX_EPSILON: c_int = 1;
const NOOP: c_int = 2;
const BLOCK_SCALE_FORMAT: c_int = 3;
const RNG_STATE: c_int = 4;
const NVFP4_2D: c_int = 5;
const STOCHASTIC: c_int = 6;
const FAST_MATH: c_int = 7;
const FOUR_OVER_SIX: c_int = 8;
const FOUR_OVER_SIX_FAST: c_int = 9;
const MXFP8_2D: c_int = 10;

/// What TransformerEngine answers for its retired attribute 3.
const INVALID_BLOCK_SCALE_FORMAT: c_int = 2;

/// The choices of `NVTENVFP44Over6Mode`, by number.
const METRICS: [Option<ErrorMetric>; 3] = [None, Some(ErrorMetric::Mae), Some(ErrorMetric::Mse)];

pub struct CastOptions {
    pub noop: TensorHandle,
    pub rng_state: TensorHandle,
    pub nvfp4_2d: bool,
    pub mx_2d: bool,
    pub stochastic: bool,
    four_over_six_mode: u8,
    pub four_over_six_fast: bool,

    // Kept for the getter only: they do not apply to these formats.
    force_pow2_scales: bool,
    amax_epsilon: f32,
    fast_math: bool,

    // Beyond TransformerEngine.
    pub scale_rounding: Option<ScaleRounding>,
    pub compute_amax: bool,
    pub parameters: Option<ActivationParameters>,
    pub global_scale: TensorHandle,
    pub search: bool,
    pub importance: TensorHandle,
    pub row_factors: TensorHandle,
    pub row_factors_grad: TensorHandle,
}

object!(CastOptions, 0xC3, "NVTEQuantizationConfig", CastOptions::NEW);

impl CastOptions {
    pub const NEW: Self = Self {
        noop: Handle::NULL,
        rng_state: Handle::NULL,
        nvfp4_2d: false,
        mx_2d: false,
        stochastic: false,
        four_over_six_mode: 0,
        four_over_six_fast: false,
        force_pow2_scales: false,
        amax_epsilon: 0.0,
        fast_math: false,
        scale_rounding: None,
        compute_amax: false,
        parameters: None,
        global_scale: Handle::NULL,
        search: false,
        importance: Handle::NULL,
        row_factors: Handle::NULL,
        row_factors_grad: Handle::NULL,
    };

    pub fn four_over_six(&self) -> Option<ErrorMetric> {
        METRICS[usize::from(self.four_over_six_mode)]
    }

    fn set(&mut self, attribute: c_int, payload: &Payload) -> Result<()> {
        match attribute {
            FORCE_POW2_SCALES => self.force_pow2_scales = payload.flag()?,
            AMAX_EPSILON => self.amax_epsilon = payload.read()?,
            NOOP => self.noop = payload.read()?,
            BLOCK_SCALE_FORMAT => _ = payload.read::<c_int>()?,
            RNG_STATE => self.rng_state = payload.read()?,
            NVFP4_2D => self.nvfp4_2d = payload.flag()?,
            STOCHASTIC => self.stochastic = payload.flag()?,
            FAST_MATH => self.fast_math = payload.flag()?,
            FOUR_OVER_SIX => match payload.read::<u8>()? {
                mode if usize::from(mode) < METRICS.len() => self.four_over_six_mode = mode,
                mode => {
                    let name = "kNVTEQuantizationConfigNVFP44Over6Mode";
                    return Err(Error::value(name, mode, "it must be 0, 1 or 2"));
                }
            },
            FOUR_OVER_SIX_FAST => self.four_over_six_fast = payload.flag()?,
            MXFP8_2D => self.mx_2d = payload.flag()?,
            _ => return Err(unknown_attribute(attribute)),
        }
        Ok(())
    }

    fn get(&self, attribute: c_int, payload: &Payload, written: Written) -> Result<()> {
        match attribute {
            FORCE_POW2_SCALES => payload.write(self.force_pow2_scales, written),
            AMAX_EPSILON => payload.write(self.amax_epsilon, written),
            NOOP => payload.write(self.noop, written),
            BLOCK_SCALE_FORMAT => payload.write(INVALID_BLOCK_SCALE_FORMAT, written),
            RNG_STATE => payload.write(self.rng_state, written),
            NVFP4_2D => payload.write(self.nvfp4_2d, written),
            STOCHASTIC => payload.write(self.stochastic, written),
            FAST_MATH => payload.write(self.fast_math, written),
            FOUR_OVER_SIX => payload.write(self.four_over_six_mode, written),
            FOUR_OVER_SIX_FAST => payload.write(self.four_over_six_fast, written),
            MXFP8_2D => payload.write(self.mx_2d, written),
            _ => Err(unknown_attribute(attribute)),
        }
    }

    fn set_parameter(&mut self, name: &str, value: f32) -> Result<()> {
        *self.parameters.get_or_insert_default().get_mut(name).ok_or_else(|| {
            let rule = format!("it must be one of {}", ActivationParameters::names().join(", "));
            Error::value("name", format_args!("{name:?}"), rule)
        })? = value;
        Ok(())
    }
}

#[cold]
fn unknown_attribute(attribute: c_int) -> Error {
    Error::value("attribute", attribute, "that is no NVTEQuantizationConfigAttribute")
}

c_functions! {
    fn nvte_create_quantization_config | mxcast_create_quantization_config() -> ConfigHandle {
        Ok(Handle::create(CastOptions::NEW))
    }

    fn nvte_destroy_quantization_config | mxcast_destroy_quantization_config(config: ConfigHandle) {
        // SAFETY: no other call uses a handle that the caller destroys.
        unsafe { config.destroy("config") }
    }

    fn nvte_set_quantization_config_attribute | mxcast_set_quantization_config_attribute(
        config: ConfigHandle, attribute: c_int, buffer: *const c_void, size: usize,
    ) {
        // SAFETY: the caller's buffer has `size` bytes, and no other call uses the handle.
        unsafe { config.get_mut("config")?.set(attribute, &Payload::new(buffer, size)) }
    }

    fn nvte_get_quantization_config_attribute | mxcast_get_quantization_config_attribute(
        config: ConfigHandle, attribute: c_int, buffer: *mut c_void, size: usize, written: Written,
    ) {
        // SAFETY: the caller's buffer has room for `size` bytes.
        let payload = unsafe { Payload::new(buffer, size) };
        config.get_or_default("config")?.get(attribute, &payload, written)
    }

    fn mxcast_set_scale_rounding(config: ConfigHandle, rounding: Text) {
        let rounding = rounding.optional("rounding")?.map(str::parse).transpose()?;
        // SAFETY: no other call uses a handle that the caller changes.
        unsafe { config.get_mut("config")? }.scale_rounding = rounding;
        Ok(())
    }

    fn mxcast_set_compute_amax(config: ConfigHandle, enabled: c_int) {
        // SAFETY: no other call uses a handle that the caller changes.
        unsafe { config.get_mut("config")? }.compute_amax = enabled != 0;
        Ok(())
    }

    fn mxcast_set_global_scale(config: ConfigHandle, global_scale: TensorHandle) {
        // SAFETY: no other call uses a handle that the caller changes.
        unsafe { config.get_mut("config")? }.global_scale = global_scale;
        Ok(())
    }

    fn mxcast_set_search(config: ConfigHandle, enabled: c_int, importance: TensorHandle) {
        // SAFETY: no other call uses a handle that the caller changes.
        let config = unsafe { config.get_mut("config")? };
        (config.search, config.importance) = (enabled != 0, importance);
        Ok(())
    }

    fn mxcast_set_row_factors(
        config: ConfigHandle, row_factors: TensorHandle, row_factors_grad: TensorHandle,
    ) {
        // SAFETY: no other call uses a handle that the caller changes.
        let config = unsafe { config.get_mut("config")? };
        (config.row_factors, config.row_factors_grad) = (row_factors, row_factors_grad);
        Ok(())
    }

    fn mxcast_set_activation_parameter(config: ConfigHandle, name: Text, value: f32) {
        // SAFETY: no other call uses a handle that the caller changes.
        unsafe { config.get_mut("config")? }.set_parameter(name.get("name")?, value)
    }
}

//! The kernel that tries a GPU's FP4 and E8M0 conversions on known answers: `probe.cuh`.

use bytemuck::Zeroable;
use mxcast_core::minifloat::{E2M1, E4M3, power_of_two};
use mxcast_core::reference::block::mx_scale;
use mxcast_core::{Result, ScaleRounding};

use super::arguments::{Address, address};
use super::stub::Stub;
use crate::function::Queue;
use crate::{Context, Successor, Target};

const PROBES: usize = 256;

arguments! {
    ProbeAnswer { elements: u32, scale: u32 }
    ProbeArguments { values: [f32; PROBES], amaxes: [f32; PROBES], answers: Address }
}

pub(crate) fn stub() -> Stub {
    Stub::new::<ProbeArguments>("Probe".into(), "probe", "probe", PROBES as u32)
}

/// Each of `points` between the floats on either side of it, over and over.
fn around(points: impl Iterator<Item = f32> + Clone) -> [f32; PROBES] {
    let mut values = points.flat_map(|point| [point.next_down(), point, point.next_up()]).cycle();
    std::array::from_fn(|_| values.next().unwrap_or_default())
}

/// Quarters hold every FP4 value and every tie. Signs alternate, so no two neighbours are alike.
fn values() -> [f32; PROBES] {
    let quarters = (0..=28).map(|quarters| quarters as f32 / 4.0);
    let mut values = around(quarters.chain([f32::MIN_POSITIVE, f32::MAX]));
    values.iter_mut().step_by(2).for_each(|value| *value = -*value);
    values[PROBES - 1] = f32::NAN;
    values
}

/// The amaxes at which a scale steps up, from the subnormal ones on, and both ends of the range.
fn amaxes() -> [f32; PROBES] {
    let exponents = (-127..-120).chain((-120..120).step_by(4));
    let steps = exponents.map(|exponent| E4M3.largest() * power_of_two(exponent));
    around(steps.chain([0.0, f32::MAX])).map(f32::abs)
}

impl Context {
    /// Runs the conversions of `target`, and describes the first result that differs from the
    /// scalar reference. It waits for a stream of its own alone, so a capture can go on meanwhile.
    pub fn find_wrong_conversion(&self, target: Target) -> Result<Option<String>> {
        let (values, amaxes) = (values(), amaxes());
        let mut answers = [ProbeAnswer::zeroed(); PROBES];
        self.outside_capture(|| {
            let kernel = self.function_for(&stub(), target)?;
            self.on_own_stream(|stream| {
                let memory = self.scratch(size_of_val(&answers), stream)?;
                let arguments =
                    ProbeArguments { values, amaxes, answers: address(memory.as_ptr()) };
                // SAFETY: the kernel writes the answers, for which `memory` has room.
                unsafe {
                    Queue::new(self, stream, Successor::Unknown).launch(&kernel, 1, &arguments)?;
                    self.copy_to_host(bytemuck::bytes_of_mut(&mut answers), memory.as_ptr(), stream)
                }
            })
        })?;
        let wrong_element = |(first, answer): (usize, &ProbeAnswer)| {
            (0..8).find_map(|place| {
                let (value, found) =
                    (values[(first + place) % PROBES], answer.elements >> (4 * place));
                difference("FP4 code of", value, found & 0xF, E2M1.encode(value))
            })
        };
        let wrong_scale = |(&amax, answer): (&f32, &ProbeAnswer)| {
            let expected = mx_scale(amax, E4M3, ScaleRounding::Up).code;
            difference("E8M0 scale for an amax of", amax, answer.scale, expected)
        };
        let element = answers.iter().enumerate().find_map(wrong_element);
        Ok(element.or_else(|| amaxes.iter().zip(&answers).find_map(wrong_scale)))
    }
}

fn difference(what: &str, input: f32, found: u32, expected: u8) -> Option<String> {
    (found != u32::from(expected))
        .then(|| format!("the {what} {input:e} came out as {found:#x}, not {expected:#x}"))
}

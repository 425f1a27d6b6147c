//! What `convert` and `check` both show: progress, counts, errors, and JSON.

use std::borrow::Cow;
use std::fmt;
use std::io::{self, BufWriter, StdoutLock, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use mxcast_checkpoint::{Distortion, Layer};
use serde::Serialize;

/// How many of the layers with the largest error are shown.
const WORST: usize = 5;

/// A longer name does not widen its column.
const MAX_WIDTH: usize = 120;

/// A bar on standard error, if that is a terminal. It vanishes when dropped.
pub struct Bar(ProgressBar);

impl Bar {
    pub fn new(verb: &'static str) -> Self {
        let template = "{msg} {wide_bar} {decimal_bytes} of {decimal_total_bytes}, {eta} left";
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = ProgressBar::no_length().with_style(style).with_message(verb);
        Self(bar.with_finish(ProgressFinish::AndClear))
    }

    pub fn show(&self, done: u64, total: u64) {
        if self.0.position() == 0 {
            self.0.set_length(total);
        }
        self.0.set_position(done);
    }
}

/// Text from a model's files, with its control characters escaped so that no terminal obeys them.
pub fn plain(text: &str) -> Cow<'_, str> {
    // The other ranges end lines, or change the direction of writing.
    let is_control =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202E}' | '\u{2066}'..='\u{2069}');
    let escape =
        |c: char| if is_control(c) { c.escape_default().to_string() } else { c.to_string() };
    if text.contains(is_control) { text.chars().map(escape).collect() } else { text.into() }
}

/// An error of a conversion or a check, whose message may quote the model's files.
pub fn failure(error: mxcast_checkpoint::Error) -> anyhow::Error {
    anyhow::anyhow!("{}", plain(&error.to_string()))
}

/// Writes to standard output. The work is done by then, so a reader that has left changes nothing.
pub fn print(write: impl FnOnce(&mut BufWriter<StdoutLock>) -> io::Result<()>) -> io::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

/// "1 layer", "2 layers".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// What follows the name of a checkpoint's format.
pub fn activations(are_quantized: bool) -> &'static str {
    if are_quantized { " with quantized activations" } else { "" }
}

/// Shown as "576 x 1536".
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape<'a>(pub &'a [usize]);

impl fmt::Display for Shape<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.iter().map(usize::to_string).collect::<Vec<_>>().join(" x "))
    }
}

/// A table of layers, with their errors where those are known.
pub fn layers<'a>(
    out: &mut impl Write,
    layers: impl Iterator<Item = &'a Layer> + Clone,
) -> io::Result<()> {
    let width = layers.clone().map(|layer| layer.name.len()).max().unwrap_or(0).min(MAX_WIDTH);
    for Layer { name, shape, error, .. } in layers {
        let error = error.map_or(String::new(), |error| format!("  {}", describe(error)));
        writeln!(out, "  {:width$}  {:>13}{error}", plain(name), Shape(shape))?;
    }
    Ok(())
}

/// The error overall, and the layers where it is largest.
pub fn errors(out: &mut impl Write, overall: Distortion, all: &[Layer]) -> io::Result<()> {
    let mut ranked: Vec<_> = all.iter().filter_map(|l| Some((l.error?.relative(), l))).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    writeln!(out, "\nError: {}. The worst layers:", describe(overall))?;
    layers(out, ranked.iter().take(WORST).map(|&(_, layer)| layer))
}

fn describe(error: Distortion) -> String {
    format!("{:.2}% (SQNR {:.1} dB)", 100.0 * error.relative(), error.sqnr_db())
}

pub fn json(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer_pretty(&mut *out, value)?;
    writeln!(out)
}

/// Warnings go to standard error, so that they are seen when the report is not.
pub fn warn(warnings: &[String]) {
    let _ = warnings.iter().try_for_each(|text| writeln!(io::stderr(), "warning: {}", plain(text)));
}

//! The calls that only find amaxes.

use mxcast::{ComputeAmax, Error, Result};

use super::quantized::Quantized;
use super::{Memory, Operand, Roles, run_all};
use crate::handles::Slot;
use crate::types::RawStream;

/// A pass that overwrites those amaxes of its output that are set.
#[derive(Clone, Copy, Default)]
pub struct FindAmax {
    /// Leave the columnwise amax alone, unless it is the only one. One of the two is needed.
    pub first_only: bool,
    pub row_scaled: bool,
    pub hadamard: Option<u16>,
    pub noop: Option<Operand>,
    pub row_factors: Option<Operand>,
}

impl FindAmax {
    /// Runs it on each pair of input and output, or on none if one is not valid.
    pub fn run_all(&self, pairs: &[(Operand, Operand)], stream: RawStream) -> Result<()> {
        let requests: Vec<_> = Memory::settle(|memory| {
            let requests = pairs.iter().map(|(input, output)| self.request(input, output, memory));
            requests.filter_map(Result::transpose).collect()
        })?;
        run_all(&requests, stream)
    }

    /// Runs it on one tensor or group, without allocating.
    pub fn run(&self, input: Operand, output: Operand, stream: RawStream) -> Result<()> {
        let allocated = output.group.and_then(|_| Quantized::new(output).ok()?.allocated_rows());
        let [input, output] = match allocated.filter(|_| input.matrix() == output.matrix()) {
            Some(rows) => [input, output].map(|group| group.first_rows(rows)),
            None => [input, output],
        };
        let row_factors = self.row_factors.map(|factors| factors.for_rows_of(&input));
        let pass = Self { row_factors, ..*self };
        match Memory::settle(|memory| pass.request(&input, &output, memory))? {
            Some((request, roles)) => super::run(&request, &roles, stream),
            None => Ok(()),
        }
    }

    fn request<'a>(
        &'a self,
        input: &'a Operand,
        output: &'a Operand,
        memory: &mut Memory,
    ) -> Result<Option<(ComputeAmax<'a>, Roles<'a>)>> {
        let mut request =
            ComputeAmax::new(input.values(memory)?, output.pointed(Slot::Amax, memory)?);
        if !self.first_only || request.amax.is_none() {
            request.columnwise_amax = output.pointed(Slot::ColumnwiseAmax, memory)?;
        }
        if request.amax.is_none() && request.columnwise_amax.is_none() {
            let missing =
                || Error::value(output.label(Slot::Amax), "null", "it receives the result");
            return if self.first_only { Err(missing()) } else { Ok(None) };
        }
        if let Some(group) = output.group {
            output.check_matches(input, input.matrix())?;
            request.input.groups = if group.varies() { output } else { input }.members(memory)?;
        }
        if let Some(factors) = &self.row_factors {
            request.input.row_factors = Some(factors.per_row(input.matrix().0, memory)?);
        }
        (request.row_scaled, request.hadamard) = (self.row_scaled, self.hadamard);
        request.noop = self.noop.map(|noop| noop.view(Slot::RowwiseData, memory)).transpose()?;
        let values = [Some(("x", input)), None, None];
        Ok(Some((request, Roles { values, quantized: Some(output) })))
    }
}

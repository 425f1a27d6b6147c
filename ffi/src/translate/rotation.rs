//! The Hadamard matrix that TransformerEngine's fused calls take in place of a sign mask.

use mxcast::{DType, Device, Error, Quantize, Result, Tensor, bf16};
use mxcast_core::reference::hadamard::rotate;

/// Makes `request` rotate its columnwise copy by `matrix`. A GPU's matrix is read by the kernel.
pub fn rotate_by<'a>(request: &mut Quantize<'a>, matrix: Tensor<'a>) -> Result<()> {
    const NAME: &str = "hadamard_matrix";
    if matrix.dtype() != DType::BF16 {
        return Err(Error::dtype(NAME, matrix.dtype(), "it must be bfloat16"));
    }
    if matrix.shape() != [16, 16] || matrix.data().is_null() {
        return Err(Error::shape(NAME, matrix.shape(), "it must be [16, 16], and not null"));
    }
    if !request.recipe.columnwise {
        return Ok(());
    }
    if matrix.device() != Device::Cpu {
        (request.recipe.hadamard, request.hadamard_matrix) = (Some(0), Some(matrix));
        return Ok(());
    }
    // SAFETY: the matrix is on the host, and has this type and shape.
    let rows = unsafe { matrix.data().cast::<[[bf16; 16]; 16]>().read_unaligned() };
    let mask = (0..16).map(|i| u16::from(rows[i][0].is_sign_negative()) << i).sum();
    for (i, row) in rows.iter().enumerate() {
        let mut expected = std::array::from_fn(|j| f32::from(i == j));
        rotate(&mut expected, mask);
        if row.map(f32::from) != expected {
            let rule = "each row must be that of the Hadamard matrix, times 0.25 or -0.25";
            let name = format_args!("row {i} of {NAME}");
            return Err(Error::value(name, format_args!("{row:?}"), rule));
        }
    }
    request.recipe.hadamard = Some(mask);
    Ok(())
}

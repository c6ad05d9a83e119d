//! Encodes weights that are already in memory.

use crate::backend::chunk::Chunk;
use crate::backend::cpu::Cpu;
use crate::error::{Error, Result};
use crate::format::Format;

/// Encodes rows of `columns` weights as the GGUF tensor type `format`, on the calling thread.
/// `importance` holds one mean squared activation for each column.
///
/// ```
/// let block = requant::encode("Q8_0", &[127.0; 32], 32, None)?;
/// // A scale of 1.0 as an f16, then 32 codes.
/// assert_eq!(block, [[0x00, 0x3c].as_slice(), &[127; 32]].concat());
/// # Ok::<(), requant::Error>(())
/// ```
pub fn encode(
    format: &str,
    weights: &[f32],
    columns: usize,
    importance: Option<&[f32]>,
) -> Result<Vec<u8>> {
    let to = Format::from_name(format, Format::GGUF_TARGETS.into_iter())?;
    if columns == 0 || !to.fits(columns) || !weights.len().is_multiple_of(columns) {
        let count = weights.len();
        return Err(Error::Usage(format!(
            "{count} weights in rows of {columns} are not whole blocks of {to}"
        )));
    }
    let is_mean_square = |value: &f32| value.is_finite() && *value >= 0.0;
    if importance
        .is_some_and(|values| values.len() != columns || !values.iter().all(is_mean_square))
    {
        return Err(Error::Usage(format!(
            "the importance must be {columns} finite values, none negative"
        )));
    }
    let chunk =
        Chunk { importance, ..Chunk::new(bytemuck::cast_slice(weights), Format::F32, to, columns) };
    let mut encoded = vec![0; chunk.encoded_bytes()];
    Cpu::detect()
        .encode(chunk, &mut encoded)
        .map_err(|bad_weight| Error::Usage(format!("the slice {bad_weight}")))?;
    Ok(encoded)
}

//! Reads llama-imatrix's importance matrices, in the GGUF format and the legacy `.dat` format.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::read::read_file;
use super::{Gguf, GgufTensor, MAGIC, Value};
use crate::container::checkpoint::safetensors::looks_like_safetensors;
use crate::container::cursor::Cursor;
use crate::container::{Problem, explain_non_model};
use crate::error::terms::CALIBRATE;
use crate::error::{Error, Result};
use crate::format::Format;
use crate::io::Source;

#[derive(Default)]
pub struct Imatrix {
    pub path: PathBuf,
    /// By tensor name, the mean squared activation of each column, one expert after another.
    pub entries: BTreeMap<String, Vec<f32>>,
    pub dataset: Option<Vec<u8>>,
    pub chunk_count: u32,
}

impl Imatrix {
    /// Real imatrices stay below 10⁹. Near `f32::MAX`, the sums of a scale search overflow.
    pub const LARGEST_VALUE: f32 = 1e24;

    pub fn open(path: &Path) -> Result<Self> {
        let file = Arc::new(Source::open(path)?);
        let imatrix = if file.starts_with(MAGIC) {
            from_gguf(&read_file(file.clone())?)
        } else if let Some(problem) =
            explain_non_model(&file).map(Problem::from).or(other_calibration(&file))
        {
            Err(problem)
        } else {
            from_legacy(&file).map_err(|problem| format!("it is not a valid imatrix ({problem})"))
        };
        file.check()?;
        let imatrix =
            imatrix.and_then(Self::checked).map_err(|problem| Error::input(path, problem))?;
        Ok(Self { path: path.into(), ..imatrix })
    }

    fn checked(mut self) -> Result<Self, Problem> {
        for (name, values) in &mut self.entries {
            if values.iter().any(|value| !value.is_finite()) {
                return Err(format!("the entry '{name}' holds NaN or infinity; calibrate again"));
            }
            if let Some(value) =
                values.iter().find(|value| !(0.0..=Self::LARGEST_VALUE).contains(*value))
            {
                return Err(format!("the entry '{name}' holds {value:e}, which is out of range"));
            }
            // Flush subnormals: multiplied by a weight they would be zero anyway.
            values.iter_mut().filter(|value| value.is_subnormal()).for_each(|value| *value = 0.0);
        }
        Ok(self)
    }
}

/// Recognises a file that was meant for `Options::stats` or `Options::calibration`.
fn other_calibration(bytes: &[u8]) -> Option<Problem> {
    // A legacy imatrix starts with small 32-bit counts, whose NUL bytes no UTF-8 text has.
    let is_printable = |byte: &u8| !byte.is_ascii_control() || byte.is_ascii_whitespace();
    let is_text = bytes.starts_with(b"\xff\xfe") || bytes.iter().take(256).all(is_printable);
    if looks_like_safetensors(bytes) {
        Some(format!("it is a safetensors file, not an imatrix; make one with {CALIBRATE}"))
    } else if is_text {
        Some(format!("it is text, not an imatrix; make one with {CALIBRATE}"))
    } else {
        None
    }
}

fn from_gguf(gguf: &Gguf) -> Result<Imatrix, Problem> {
    let by_name: HashMap<_, _> =
        gguf.tensors.iter().map(|tensor| (tensor.name(), tensor)).collect();
    let mut entries = BTreeMap::new();
    for sums in &gguf.tensors {
        let full_name = sums.name();
        let Some(name) = full_name.strip_suffix(".in_sum2") else { continue };
        let counts = by_name.get(&*format!("{name}.counts"));
        let means = counts.and_then(|counts| mean_squares(sums, counts));
        entries.insert(
            name.into(),
            means.ok_or(format!("the entry '{name}' lacks counts that match its sums"))?,
        );
    }
    if entries.is_empty() {
        return Err("it is a GGUF file, but not an imatrix".into());
    }
    let chunk_count = gguf.metadata.get("imatrix.chunk_count").and_then(Value::to_count);
    Ok(Imatrix {
        entries,
        dataset: gguf.metadata.get("imatrix.datasets").and_then(Value::to_text).map(Vec::from),
        chunk_count: chunk_count.unwrap_or(0) as u32,
        ..Imatrix::default()
    })
}

fn mean_squares(sums: &GgufTensor, counts: &GgufTensor) -> Option<Vec<f32>> {
    let floats = |tensor: &GgufTensor| -> Option<Vec<f32>> {
        let bytes = tensor.matrix.origin().bytes();
        (tensor.format() == Format::F32).then(|| bytemuck::pod_collect_to_vec(bytes))
    };
    let columns = sums.shape[0];
    let mut values = floats(sums)?;
    let counts = floats(counts)?;
    if columns == 0 || values.len() / columns != counts.len() {
        return None;
    }
    for (expert, count) in values.chunks_mut(columns).zip(counts) {
        // `in_sum2 / counts`. As in llama-quantize, an expert that was never used gets all ones.
        expert
            .iter_mut()
            .for_each(|value| *value = if count == 0.0 { 1.0 } else { *value / count });
    }
    Some(values)
}

fn from_legacy(bytes: &[u8]) -> Result<Imatrix, Problem> {
    let mut cursor = Cursor::new(bytes, usize::MAX);
    let mut imatrix = Imatrix::default();
    for _ in 0..read_count(&mut cursor, 16, "entries")? {
        let len = read_count(&mut cursor, 1, "bytes in one name")?;
        let name = String::from_utf8_lossy(cursor.take(len)?).into_owned();
        let calls = cursor.read::<i32>()?.max(1);
        let len = read_count(&mut cursor, 4, "values")?;
        let sums: Vec<f32> = bytemuck::pod_collect_to_vec(cursor.take(4 * len)?);
        imatrix.entries.insert(name, sums.iter().map(|sum| sum / calls as f32).collect());
    }
    if cursor.remaining() > 0 {
        imatrix.chunk_count = cursor.read::<i32>()?.max(0).cast_unsigned();
        let len = cursor.read::<u32>()?;
        imatrix.dataset = Some(cursor.take(len as usize)?.into());
    }
    Ok(imatrix)
}

fn read_count(
    cursor: &mut Cursor,
    least_bytes_each: usize,
    things: &str,
) -> Result<usize, Problem> {
    match cursor.read::<u32>()? {
        0 => Err(format!("it claims no {things}")),
        count => cursor.bounded(count.into(), least_bytes_each, things),
    }
}

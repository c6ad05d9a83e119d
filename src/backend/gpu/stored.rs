//! Weights on a GPU in the format of their file, and their decoding there.

use std::sync::Arc;

use super::blame;
use super::launch::{Launch, Operation};
use super::stream::{Array, OperationInputs, Stream};
use crate::backend::chunk::Chunk;
use crate::backend::cpu::Cpu;
use crate::backend::synthetic;
use crate::error::{Error, Result, lock};
use crate::format::Format;

pub struct StoredRows {
    format: Format,
    weights: usize,
    bytes: Array,
    /// The points of an i-quant's lattice.
    grid: Option<Array>,
}

impl StoredRows {
    /// `format` is among [`Format::GGUF_TARGETS`]. The first weights in it start its self-test.
    pub fn new(stream: &Arc<Stream>, format: Format, weights: usize, bytes: &[u8]) -> Result<Self> {
        let mut trusted = lock(&stream.trusted_decoders);
        if !trusted.contains(&format) {
            check_decoder(stream, format)?;
            trusted.insert(format);
        }
        Ok(Self::upload(stream, format, weights, bytes))
    }

    fn upload(stream: &Arc<Stream>, format: Format, weights: usize, bytes: &[u8]) -> Self {
        let grid = format.lattice().map(|lattice| {
            let points: Vec<_> = lattice.grid.points.iter().copied().map(f32::from).collect();
            stream.upload(&points)
        });
        let bytes = stream.upload(bytes);
        bytes.make_disposable();
        Self { format, weights, bytes, grid }
    }

    /// False if the device has needed their room since. Any other operation may take it, so
    /// [`Self::decode`] has to come straight after this or [`Self::new`].
    pub fn is_present(&self) -> bool {
        self.bytes.is_defined()
    }

    pub fn decode(&self) -> Array {
        let operation = Operation::Decode(self.format);
        let y = self.bytes.stream.undefined(self.weights);
        y.launch(
            &Launch::by_lanes(operation, &[self.weights], self.weights, 1),
            OperationInputs { x: self.grid.as_ref(), side: Some(&self.bytes), state: None },
        );
        y
    }
}

fn check_decoder(stream: &Arc<Stream>, format: Format) -> Result<()> {
    const COLUMNS: usize = 768;

    let cpu = Cpu::detect();
    let mut weights = synthetic::weights(0, 3 * COLUMNS);
    // These make subnormal scales.
    weights[..256].iter_mut().for_each(|weight| *weight /= 100.0);
    let chunk = Chunk::new(bytemuck::cast_slice(&weights), Format::F32, format, COLUMNS);
    let mut bytes = vec![0; chunk.encoded_bytes()];
    let mut expected = vec![0.0; weights.len()];
    cpu.encode(chunk, &mut bytes)
        .and_then(|()| cpu.decode(format, &bytes, &mut expected))
        .map_err(|error| Error::Internal(error.to_string()))?;

    let found = StoredRows::upload(stream, format, weights.len(), &bytes).decode().download()?;
    // A GPU may fuse the product with the offset, which can change the last bit.
    let is_close = |(a, b): (&f32, &f32)| (a - b).abs() <= 1e-7;
    if found.iter().zip(&expected).all(is_close) {
        return Ok(());
    }
    let failure = format!("its {format} decoder disagrees with the CPU's in the self-test");
    Err(blame(stream.gpu().name(), failure))
}

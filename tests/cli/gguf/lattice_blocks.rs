//! The blocks of the lattice formats, which need not be the peer's but must be as good.

use super::fixtures::file::Gguf;
use super::fixtures::imatrix::Imatrix;
use super::fixtures::models::SHALLOW;
use super::fixtures::tensor::{BF16, Tensor};
use super::fixtures::{folder_with, quantize};
use super::llama_cpp::LlamaCpp;
use crate::support::needs;
use crate::support::scratch::Scratch;
use crate::support::weights::Texture;

const FORMATS: [&str; 7] = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"];
const BLOCK: usize = 256;
const COLUMNS: usize = 2 * BLOCK;

/// The blocks of each matrix that hold only zeros. Each shares its row with one that does not.
const ZERO_BLOCKS: [usize; 2] = [0, 5];

/// A model with one matrix for each format, so that a single run encodes them all. The peer takes
/// seconds to prepare its grids.
struct Specimens {
    model: Gguf,
    imatrix: Imatrix,
    scratch: Scratch,
    flags: String,
}

fn name_of(format: &str) -> String {
    format!("blk.0.{}.weight", format.to_lowercase())
}

impl Specimens {
    fn new(formats: &[&str], rows: usize, texture: Texture) -> Self {
        let matrix = |format: &&str| {
            let mut tensor = Tensor::random(&name_of(format), &[COLUMNS, rows], BF16, texture);
            for block in ZERO_BLOCKS {
                (0..BLOCK).for_each(|index| tensor.set(block * BLOCK + index, 0.0));
            }
            tensor
        };
        let model = Gguf { tensors: formats.iter().map(matrix).collect(), ..SHALLOW.build() };
        let (imatrix, scratch) = (Imatrix::for_model(&model), folder_with(&model));
        imatrix.write_gguf(&scratch.path("imatrix.gguf"));
        let pin = |format: &&str| format!(" --tensor-type {}={format}", name_of(format));
        let pins: String = formats.iter().map(pin).collect();
        let flags = format!("--imatrix imatrix.gguf{pins}");
        Self { model, imatrix, scratch, flags }
    }

    /// Writes `out.gguf`.
    fn quantize(&self) -> Gguf {
        quantize(&self.scratch, &format!("Q8_0 {}", self.flags))
    }

    /// The squared error of a decoded matrix, weighted by the importance of each column.
    fn error(&self, decoded: &Gguf, name: &str) -> f32 {
        let entry = self.imatrix.entries.iter().find(|entry| entry.name == name).unwrap();
        let pairs = self.model.tensor(name).values().into_iter().zip(decoded.tensor(name).values());
        let weighted = pairs.zip(entry.sums.iter().cycle());
        weighted.map(|((x, y), importance)| importance * (x - y) * (x - y)).sum()
    }
}

#[test]
fn the_peer_decodes_each_format_to_an_error_near_its_own() {
    let Some(llama) = LlamaCpp::or_skip() else { return };
    let specimens = Specimens::new(&FORMATS, 64, Texture::Ordinary);
    let Specimens { scratch, flags, .. } = &specimens;
    scratch.write("theirs.gguf", llama.quantize(scratch, flags, "model.gguf", "Q8_0"));
    let output = specimens.quantize();
    let [ours, theirs] = ["out.gguf", "theirs.gguf"].map(|file| llama.decode(scratch, file));

    let ratios = FORMATS.map(|format| {
        let name = name_of(format);
        assert_eq!(output.tensor(&name).dtype.name, format);
        (format, specimens.error(&ours, &name) / specimens.error(&theirs, &name))
    });
    assert!(ratios.iter().all(|&(_, ratio)| ratio <= 1.1), "times the peer's error: {ratios:?}");
}

/// requant's decoders stand in for ggml's, to which the case `every-block-type` holds them.
#[test]
fn zero_blocks_decode_to_zeros_and_awkward_ones_to_finite_weights() {
    let specimens = Specimens::new(&FORMATS, 16, Texture::Awkward);
    let decoded = quantize(&folder_with(&specimens.quantize()), "F32 --allow-requantize");
    for format in FORMATS {
        let weights = decoded.tensor(&name_of(format)).values();
        assert!(weights.iter().all(|weight| weight.is_finite()), "{format}");
        assert!(weights.iter().any(|&weight| weight != 0.0), "{format}");
        for block in ZERO_BLOCKS {
            assert_eq!(weights[block * BLOCK..][..BLOCK], [0.0; BLOCK], "{format}");
        }
    }
}

#[test]
fn the_gpu_writes_the_same_blocks_as_the_cpu() {
    let Some(_) = needs::adapters() else { return };
    let specimens = Specimens::new(&["IQ1_S", "IQ3_XXS"], 4, Texture::Awkward);
    let job = format!("model.gguf gpu.gguf Q8_0 {} --backend gpu", specimens.flags);
    specimens.scratch.requant(&job).succeeds();
    let on_gpu = Gguf::parse(&specimens.scratch.read("gpu.gguf"));
    assert_eq!(on_gpu.difference(&specimens.quantize()), None);
}

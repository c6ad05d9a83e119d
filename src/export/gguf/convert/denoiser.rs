//! A denoiser as the 16-bit GGUF model that ComfyUI-GGUF, stable-diffusion.cpp and diffusers all
//! read: the original names with no wrapper, and every shape as it is.

use super::conversion::Conversion;
use crate::container::Fault;
use crate::container::checkpoint::{Checkpoint, Tensor};
use crate::container::gguf::{DEFAULT_ALIGNMENT, Gguf, GgufTensor, Metadata, Value};
use crate::error::some_of;
use crate::format::Format;
use crate::io::{Source, Span};
use crate::model::NameParts;
use crate::model::anatomy::{is_embedding, module_of};
use crate::model::denoiser::{Architecture, DENOISER_KEY, FoundDenoiser};
use crate::model::source::decode_denoiser;
use crate::tensor::Matrix;

/// ComfyUI-GGUF's limit, in bytes.
const LONGEST_NAME: usize = 127;

/// Tensors of at most this many weights are F32.
const MOST_IN_SMALL_TENSOR: usize = 1024;
const MOST_IN_BARE_PARAMETER: usize = 1 << 22;

/// What Cosmos has saved of its training, which no program reads.
const TRAINING_STATE: NameParts = NameParts::anywhere(&["accum_", "_extra_state"]);

pub fn convert(source: &Checkpoint, allows_requantizing: bool) -> Result<Conversion, Fault> {
    FoundDenoiser::check_is_no_adapter(source)?;
    if source.pipeline.as_ref().is_some_and(|pipeline| !pipeline.later_denoisers.is_empty()) {
        return Err(
            "it has several denoisers, and a GGUF file holds one; name the folder of each".into()
        );
    }
    let denoiser = FoundDenoiser::in_checkpoint(source);
    let architecture = denoiser.architecture;
    let gguf_name = architecture.gguf_name.ok_or_else(|| architecture.objection_to_names())?;

    let (own, others): (Vec<_>, Vec<_>) = source
        .tensors
        .iter()
        .cloned()
        .partition(|tensor| denoiser.own_name(&tensor.name).is_some());
    let decoded = decode_denoiser(&source.with_tensors(own), allows_requantizing)?;
    let mut tensors = Vec::new();
    for tensor in &decoded.tensors {
        let name = denoiser.own_name(&tensor.name).unwrap_or(&tensor.name);
        if tensor.shape.contains(&0) {
            tensors.push(flag(name, tensor));
        } else if !TRAINING_STATE.occur_in(name) {
            tensors.push(gguf_tensor(name, tensor, architecture)?);
        }
    }

    let mut metadata = Metadata::default();
    metadata.set("general.architecture", Value::text(gguf_name));
    metadata.set(DENOISER_KEY, Value::text(architecture.name));
    // ComfyUI builds LTX-Video from this, since its shapes do not tell all.
    let header = source.shards[0].metadata.as_ref();
    if let Some(config) = header.and_then(|header| header.get("config")?.as_str()) {
        metadata.set("config", Value::text(config));
    }

    let mut warnings = Vec::new();
    if !architecture.is_known() {
        warnings.push(format!(
            "requant does not know this denoiser, so it quantizes only its repeated blocks, and calls it {gguf_name}, since ComfyUI-GGUF wants a name from its list; check that your program loads it"
        ));
    }
    let mut components = Vec::from_iter(others.iter().map(component_of));
    components.sort();
    components.dedup();
    if !components.is_empty() {
        let names = some_of(&components);
        warnings.push(format!("a GGUF file holds only the denoiser, so it leaves out {names}"));
    }
    let model = Gguf {
        path: source.path.clone(),
        name: source.name(),
        shards: source.shards.iter().map(|shard| shard.file.clone()).collect(),
        metadata,
        alignment: DEFAULT_ALIGNMENT,
        tensors,
    };
    Ok(Conversion {
        model,
        companions: Vec::new(),
        inputs: Vec::new(),
        warnings,
        ignored_window: None,
    })
}

fn component_of(tensor: &Tensor) -> String {
    tensor.name.split('.').next().unwrap_or_default().into()
}

/// ComfyUI's files have empty tensors as flags, such as `v_pred`. Only their presence counts, and
/// not every reader of GGUF takes an empty tensor, so each gets one zero.
fn flag(name: &str, tensor: &Tensor) -> GgufTensor {
    let zero = Span::whole(Source::owned(tensor.data.source.path(), Format::F32.to_bytes(&[0.0])));
    GgufTensor::stored(name.into(), vec![1], Format::F32, zero)
}

fn gguf_tensor(
    name: &str,
    tensor: &Tensor,
    architecture: &Architecture,
) -> Result<GgufTensor, Fault> {
    if name.len() > LONGEST_NAME {
        let problem =
            format!("has a name of over {LONGEST_NAME} bytes, which ComfyUI-GGUF refuses");
        return Err(Fault::of_tensor(&tensor.name, problem));
    }
    let not_float =
        || Fault::of_tensor(&tensor.name, format!("is {}, where floats are needed", tensor.dtype));
    let matrix = tensor.matrix().ok_or_else(not_float)?;
    // ComfyUI-GGUF and diffusers treat BF16 as a block type, which only a linear layer decodes.
    let module = module_of(tensor).filter(|_| matrix.weights() > MOST_IN_SMALL_TENSOR);
    let format = match (tensor.shape.len(), module) {
        (2, Some(module)) if is_linear(name, &matrix, architecture) && !is_embedding(module) => {
            matrix.format
        }
        (4, Some(_)) => Format::F16,
        _ => Format::F32,
    };
    let mut shape = Vec::from_iter(tensor.shape.iter().rev().copied());
    if shape.is_empty() {
        shape.push(1);
    }
    Ok(GgufTensor {
        raw_name: name.into(),
        shape,
        matrix: matrix.cast(format),
        shard: 0,
        passes_through: false,
    })
}

/// Outside the blocks and the known first and last layers, a small matrix may be a bare parameter, as
/// in Wan Animate's motion encoder.
fn is_linear(name: &str, matrix: &Matrix, architecture: &Architecture) -> bool {
    architecture.is_in_block(name, |_| true)
        || architecture.reason_to_spare(name, matrix.rows, matrix.columns).is_some()
        || matrix.weights() > MOST_IN_BARE_PARAMETER
}

//! The vision tower of a checkpoint as an mmproj: the GGUF file of the architecture `clip` that
//! llama.cpp's mtmd loads beside the text model.

use super::conversion::{ADAPTERS_KEY, Conversion};
use crate::container::checkpoint::Checkpoint;
use crate::container::gguf::{DEFAULT_ALIGNMENT, Gguf, GgufTensor, Metadata, Value};
use crate::container::{Fault, Problem};
use crate::error::terms::MMPROJ;
use crate::error::{Error, Result};
use crate::export::gguf::companion::Companion;
use crate::format::Format;
use crate::model::source::dequantize;
use crate::model::vision::{self, Processor, TextModel, Tower, TowerTensor, Usage};
use crate::recipe::MmprojChoice;
use crate::recipe::catalog::FileType;

/// The keys of the text model that do not describe its tower too.
const OWN_KEYS: [&str; 5] = [
    "general.architecture",
    "general.type",
    "general.file_type",
    "general.size_label",
    "general.sampling.",
];

/// Adds the mmproj of the checkpoint, if it has a tower, to the conversion of its text model.
pub fn add_to(
    conversion: &mut Conversion,
    checkpoint: &Checkpoint,
    text_model: TextModel,
    choice: MmprojChoice,
) -> Result<()> {
    let (file_type, is_requested) = match choice {
        MmprojChoice::None => return Ok(()),
        MmprojChoice::IfPossible(file_type) => (file_type, false),
        MmprojChoice::Required(file_type) => (Some(file_type), true),
    };
    let path = &checkpoint.path;
    // A folder like these still has a sound text model, whereas a damaged tower fails the job.
    let mut leave_out = |problem: Problem| {
        if is_requested {
            return Err(Error::input(path, format!("requant cannot write an mmproj: {problem}")));
        }
        conversion.warnings.push(format!("there is no mmproj for the vision tower: {problem}"));
        Ok(())
    };
    if !vision::has_tower(checkpoint) {
        return if is_requested { leave_out("it has no vision tower".into()) } else { Ok(()) };
    }
    let family = match vision::tower_family(checkpoint) {
        Ok(family) => family,
        Err(problem) => return leave_out(problem),
    };
    let processor = match Processor::read(checkpoint)? {
        Some(processor) => processor,
        None if family.needs_processor_config => return leave_out(Processor::absence()),
        None => Processor::default(),
    };

    let name = family.name;
    let remedy = format!("{MMPROJ} none gives the text model alone");
    let sentence =
        |problem| format!("requant cannot convert its {name} vision tower: {problem}; {remedy}");
    let refusal = |fault: Fault| fault.within(sentence).in_file(path);
    // Converting the text model has already refused a source that may not be decoded.
    let source = dequantize(checkpoint, true).map_err(refusal)?;
    let tower = Tower::from_checkpoint(&source, family, &processor, text_model).map_err(refusal)?;
    let file_type = file_type.unwrap_or_else(|| half_type(&tower));
    let float_type = if file_type.base().is_float() { file_type } else { half_type(&tower) };
    let text = &conversion.model;
    let model = Gguf {
        path: text.path.clone(),
        name: text.name.clone(),
        shards: text.shards.clone(),
        metadata: metadata_of(&tower, &text.metadata),
        alignment: DEFAULT_ALIGNMENT,
        tensors: tower.tensors.iter().map(|it| gguf_tensor(it, float_type.base())).collect(),
    };
    conversion.companions.push(Companion { kind: "mmproj", model, file_type, is_requested });
    conversion.inputs.extend(processor.files);
    conversion.warnings.extend(tower.caveat.map(String::from));
    Ok(())
}

/// The 16-bit type that loses nothing of the tower, and F16 for a tower in F32.
fn half_type(tower: &Tower) -> FileType {
    let is_bf16 = |it: &TowerTensor| it.usage == Usage::Linear && it.matrix.format == Format::BF16;
    if tower.tensors.iter().any(is_bf16) { FileType::BF16 } else { FileType::F16 }
}

fn metadata_of(tower: &Tower, text_model: &Metadata) -> Metadata {
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", Value::text("clip"));
    metadata.set("general.type", Value::text("mmproj"));
    let is_shared = |key: &str| {
        let is_own = OWN_KEYS.iter().any(|start| key.starts_with(start));
        key == ADAPTERS_KEY || (key.starts_with("general.") && !is_own)
    };
    for (key, value) in text_model.iter().filter(|(key, _)| is_shared(key)).chain(tower.keys.iter())
    {
        metadata.set(&key, value.clone());
    }
    metadata
}

/// `float` is the format of the linear layers, from which a recipe may go on to quantize them.
fn gguf_tensor(tensor: &TowerTensor, float: Format) -> GgufTensor {
    let format = match tensor.usage {
        Usage::Linear => float,
        Usage::Kernel if float == Format::F16 => Format::F16,
        Usage::Kernel | Usage::Elementwise => Format::F32,
    };
    let mut shape = Vec::from_iter(tensor.shape.iter().rev().copied());
    if shape.is_empty() {
        shape.push(1);
    }
    GgufTensor {
        raw_name: tensor.name.clone().into(),
        shape,
        matrix: tensor.matrix.clone().cast(format),
        shard: 0,
        passes_through: false,
    }
}

//! Plans a GGUF file as llama-quantize would write it.

mod file_type;
mod importance;
mod mix;
mod names;

use std::path::Path;

use super::{Options, Output, Plan, PlannedTensor, output_file, some_of};
use crate::container::gguf::{Gguf, Imatrix, Metadata, Tensor, TensorHeader, Value, lay_out};
use crate::engine::{Destination, Matrix, OutputFile, Task, Work};
use crate::error::{Error, Result};
use crate::format::Format;
pub use file_type::FileType;
use importance::Importance;
use mix::Mix;
use names::Role;

/// What becomes of one tensor.
struct Choice<'a> {
    tensor: &'a Tensor,
    format: Format,
    reason: String,
    /// The format is a stand-in for one whose blocks do not divide the rows.
    is_fallback: bool,
    importance: Option<&'a [f32]>,
}

pub fn plan(
    model: &Gguf,
    type_name: &str,
    output: Option<&Path>,
    options: &Options,
) -> Result<Plan> {
    let file_type = FileType::from_name(type_name)?;
    let input = model.file.path();
    if model.metadata.get("split.count").and_then(Value::to_count) > Some(1) {
        return Err(Error::input(
            input,
            "it is one shard of a split model; merge it with llama-gguf-split",
        ));
    }
    let imatrix = options.imatrix.as_deref().map(Imatrix::open).transpose()?;
    let mut importance =
        imatrix.as_ref().map(|imatrix| Importance::new(imatrix, model)).transpose()?;

    let mut choices = choose_formats(model, file_type, options);
    for choice in choices.iter_mut().filter(|choice| choice.is_conversion()) {
        if let Some(importance) = &mut importance {
            choice.importance = importance.of(choice.tensor, choice.format)?;
        }
        choice.check(file_type)?;
    }
    if file_type.base().is_quantized() && !choices.iter().any(|choice| choice.format.is_quantized())
    {
        return Err(Error::input(
            input,
            format!("it has no tensor that {} can quantize", file_type.name()),
        ));
    }

    let path = match output {
        Some(output) => output_file(input, output, &file_type.name(), "gguf"),
        None => input.with_file_name(format!("ggml-model-{}.gguf", file_type.name())),
    };
    let headers: Vec<_> = choices.iter().map(Choice::header).collect();
    let layout =
        lay_out(&metadata(model, file_type, importance.as_ref()), model.alignment, &headers);
    let destinations = layout.offsets.iter().map(|&offset| Destination { file: 0, offset });
    let work = Work {
        inputs: [input].into_iter().chain(options.imatrix.as_deref()).map(Into::into).collect(),
        tasks: choices.iter().zip(destinations).flat_map(|(choice, to)| choice.tasks(to)).collect(),
        files: vec![OutputFile {
            path: path.clone(),
            len: layout.len,
            literals: vec![(0, layout.header)],
        }],
    };
    let tensors = choices.iter().map(Choice::describe).collect();
    let warnings = importance
        .iter()
        .flat_map(Importance::warnings)
        .chain(fallback_warning(&choices))
        .collect();
    Ok(Plan {
        work,
        outputs: vec![Output::new(path, file_type.name(), layout.len, tensors)],
        warnings,
    })
}

/// The tensors in the order of the output: by layer, and by name within one.
fn choose_formats<'a>(model: &'a Gguf, file_type: FileType, options: &Options) -> Vec<Choice<'a>> {
    let mut tensors: Vec<_> = model.tensors.iter().collect();
    tensors.sort_by_cached_key(|&tensor| (names::layer_of(&tensor.name()), &tensor.raw_name));
    let base = file_type.base();
    let mut mix = Mix::new(model, file_type, options.imatrix.is_some());

    let choose = |tensor: &'a Tensor| {
        let has_weights = tensor.format.is_float() || tensor.format.is_quantized();
        let kept =
            names::reason_to_keep(tensor).or((!has_weights).then_some("not F32, F16 or BF16"));
        let (format, reason) = match kept {
            Some(reason) => (tensor.format, reason),
            None if options.pure || base.is_float() => (base, "the base type"),
            None => mix.choose(tensor).unwrap_or((base, "the base type")),
        };
        let columns = tensor.shape[0];
        let is_fallback = !format.fits(columns);
        let (format, reason) = if is_fallback {
            (mix::fallback(format, columns), format!("rows of {columns} do not fit {format}"))
        } else {
            (format, reason.into())
        };
        Choice { tensor, format, reason, is_fallback, importance: None }
    };
    tensors.into_iter().map(choose).collect()
}

fn metadata(model: &Gguf, file_type: FileType, importance: Option<&Importance>) -> Metadata {
    let mut metadata = model.metadata.clone();
    for key in ["split.no", "split.count", "split.tensors.count"] {
        metadata.remove(key);
    }
    metadata.set("general.quantization_version", Value::u32(2));
    metadata.set("general.file_type", Value::u32(file_type as u32));
    importance.inspect(|importance| importance.record(&mut metadata));
    metadata
}

fn fallback_warning(choices: &[Choice]) -> Option<String> {
    let fallbacks = choices.iter().filter(|choice| choice.is_fallback);
    let names: Vec<_> = fallbacks.map(|choice| choice.tensor.name().into()).collect();
    (!names.is_empty()).then(|| {
        format!(
            "the rows of {} are no whole number of blocks, so they take a larger type",
            some_of(&names)
        )
    })
}

impl Choice<'_> {
    fn is_conversion(&self) -> bool {
        self.format != self.tensor.format
    }

    fn check(&self, file_type: FileType) -> Result<()> {
        let (tensor, name) = (self.tensor, self.tensor.name());
        let needs_importance = file_type == FileType::Q2_K_S
            && self.format == Format::Q2_K
            && !matches!(Role::of(&name), Role::Embedding | Role::Output);
        let problem = if tensor.format.is_quantized() {
            format!(
                "tensor '{name}' is already {}; start from an F32, F16 or BF16 model",
                tensor.format
            )
        } else if needs_importance && self.importance.is_none() {
            format!(
                "{} needs an imatrix entry for tensor '{name}'; pass --imatrix",
                file_type.name()
            )
        } else {
            return Ok(());
        };
        Err(Error::input(tensor.file.path(), problem))
    }

    fn header(&self) -> TensorHeader<'_> {
        TensorHeader {
            name: &self.tensor.raw_name,
            shape: self.tensor.trimmed_shape(),
            format: self.format,
        }
    }

    /// One task, or with an imatrix one for each expert's matrix.
    fn tasks(&self, destination: Destination) -> Vec<Task> {
        let (tensor, from, to) = (self.tensor, self.tensor.format, self.format);
        let columns = tensor.shape[0];
        let weights = if self.importance.is_some() {
            columns * tensor.dimension(1)
        } else {
            tensor.weights()
        };
        let task = |index: usize| {
            let offset = tensor.offset + from.bytes_for(index * weights);
            let mut matrix = Matrix::flat(tensor.file.clone(), offset, from, weights);
            if self.is_conversion() && to.is_quantized() {
                (matrix.rows, matrix.columns) = (weights / columns, columns);
            }
            Task {
                importance: self
                    .importance
                    .map(|all| all[index * columns % all.len()..][..columns].into()),
                ..Task::new(
                    tensor.name().into(),
                    matrix,
                    to,
                    destination.after(to.bytes_for(index * weights)),
                )
            }
        };
        (0..tensor.weights().checked_div(weights).unwrap_or(0)).map(task).collect()
    }

    fn describe(&self) -> PlannedTensor {
        PlannedTensor {
            name: self.tensor.name().into(),
            shape: self.tensor.trimmed_shape().into(),
            from: self.tensor.format.to_string(),
            to: self.format.to_string(),
            quantized: self.format.is_quantized(),
            bytes: self.format.bytes_for(self.tensor.weights()) as u64,
            reason: self.reason.clone(),
        }
    }
}

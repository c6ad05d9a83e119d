//! The tensors of a checkpoint's text model, found by their family's names.

use std::collections::HashMap;

use super::assemble::TensorPool;
use super::faults::{misfit, missing, stray};
use super::mtp_tensors::MtpTensors;
use super::rearrange::rearrange;
use crate::container::Fault;
use crate::container::checkpoint::{Checkpoint, Tensor};
use crate::model::config::Config;
use crate::model::family::{EXPERT_NUMBER, Family};
use crate::model::hyperparameters::Hyperparameters;
use crate::model::module::Module;
use crate::model::mtp::MtpNaming;
use crate::model::names::{LayerName, bare_name};
use crate::model::role::Role;
use crate::model::structure::RowLayout;
use crate::model::vision::is_vision_tensor;
use crate::tensor::Matrix;

/// The endings that turn a module's name into the name of its weight, and of its bias. Old BERTs
/// have `gamma` and `beta`, and a bare parameter has no ending.
const WEIGHT_ENDINGS: [&str; 3] = [".weight", ".gamma", ""];
const BIAS_ENDINGS: [&str; 3] = [".bias", ".beta", "_bias"];

/// The name endings of constant buffers that transformers has saved, and that nothing reads.
const BUFFERS: [&str; 6] = [
    ".inv_freq",
    ".attn.bias",
    ".attention.bias",
    ".masked_bias",
    ".position_ids",
    ".token_type_ids",
];

/// llama.cpp's own limit.
const MOST_EXPERTS: usize = 512;

pub fn is_buffer(name: &str) -> bool {
    BUFFERS.iter().any(|end| name.ends_with(end))
}

/// `name` is a bare name.
pub fn is_audio_tensor(name: &str) -> bool {
    ["audio_", "embed_audio."].iter().any(|start| name.starts_with(start))
}

/// Whether a stack of experts has the model's `width` on the axis where GGUF has it: the outputs of
/// down, and the inputs of gate and up.
fn has_width_as_in_gguf(Module { role, weights, stacked, .. }: &Module, width: usize) -> bool {
    match role {
        Role::ExpertDown => weights.rows == stacked.unwrap_or(1) * width,
        _ => weights.columns == width,
    }
}

pub struct CheckpointTensors<'a> {
    family: &'static Family,
    by_bare_name: HashMap<&'a str, TensorSlot<'a>>,
    /// The wrappers before the embedding's bare name, such as `model.`.
    prefix: &'a str,
    /// The columns of the embedding.
    pub width: usize,
    has_audio: bool,
    /// Set if these are the tensors of the MTP layer, and not those of the model itself.
    mtp_naming: Option<MtpNaming>,
}

/// A tensor, and whether a module has used it. It is not removed on use, because two modules may be
/// parts of it.
struct TensorSlot<'a> {
    tensor: &'a Tensor,
    is_used: bool,
}

struct Taken<'a> {
    tensor: &'a Tensor,
    matrix: Matrix,
}

/// A slot for each tensor whose bare name `is_wanted`, buffers aside.
fn slots(
    checkpoint: &Checkpoint,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<HashMap<&str, TensorSlot<'_>>, Fault> {
    let mut slots = HashMap::new();
    for tensor in &checkpoint.tensors {
        let name = bare_name(&tensor.name);
        if !is_wanted(name) || is_buffer(name) {
            continue;
        }
        if slots.insert(name, TensorSlot { tensor, is_used: false }).is_some() {
            return Err(stray(&tensor.name));
        }
    }
    Ok(slots)
}

impl<'a> CheckpointTensors<'a> {
    pub fn new(
        checkpoint: &'a Checkpoint,
        family: &'static Family,
        config: &Config,
    ) -> Result<Self, Fault> {
        let mtp = MtpTensors::of(checkpoint, family)?;
        let drops_head = !family.has(Role::Output) && config.is_on("tie_word_embeddings")?;
        let by_bare_name = slots(checkpoint, |name| {
            let is_other_part =
                is_vision_tensor(name) || is_audio_tensor(name) || mtp.contains(name);
            !(is_other_part || (drops_head && name == "lm_head.weight"))
        })?;

        let name = family.names_of(Role::Embedding, None).next().unwrap_or_default() + ".weight";
        let embedding = by_bare_name.get(&*name).ok_or_else(|| missing(&name))?.tensor;
        Ok(Self {
            family,
            by_bare_name,
            prefix: embedding.name.strip_suffix(&name).unwrap_or_default(),
            width: embedding.shape.last().copied().unwrap_or(0),
            has_audio: checkpoint.tensors.iter().any(|it| is_audio_tensor(bare_name(&it.name))),
            mtp_naming: None,
        })
    }

    pub fn of_mtp_layer(
        checkpoint: &'a Checkpoint,
        family: &'static Family,
        naming: MtpNaming,
    ) -> Result<Self, Fault> {
        let of_model = Self::new(checkpoint, family, &family.config(checkpoint))?;
        let mtp = MtpTensors::of(checkpoint, family)?;
        Ok(Self {
            by_bare_name: slots(checkpoint, |name| mtp.is_needed(name))?,
            prefix: if naming == MtpNaming::OwnStack { "" } else { of_model.prefix },
            mtp_naming: Some(naming),
            ..of_model
        })
    }

    /// A warning about the part of the checkpoint that no file gets, if there is one.
    pub fn caveat(&self) -> Option<String> {
        self.has_audio.then(|| "the model is converted without the audio encoder".into())
    }

    /// The bare names that a module may have.
    fn names_of(&self, role: Role, layer: Option<usize>) -> Vec<String> {
        let usual = self.family.names_of(role, layer);
        let (Some(naming), Some(layer)) = (self.mtp_naming, layer) else { return usual.collect() };
        let renamed =
            usual.filter_map(|name| Some(naming.name_of(layer, LayerName::of(&name)?.rest)));
        renamed.chain(naming.own_name_of(layer, role)).collect()
    }

    /// Takes the module's tensor with the first of these endings that the checkpoint has.
    fn take(&mut self, module: &str, endings: &[&str]) -> Result<Option<Taken<'a>>, Fault> {
        for ending in endings {
            let Some(slot) = self.by_bare_name.get_mut(&*format!("{module}{ending}")) else {
                continue;
            };
            slot.is_used = true;
            let tensor = slot.tensor;
            let Some(matrix) = tensor.matrix() else {
                let clause = format!("is {}, where floats are needed", tensor.dtype);
                return Err(Fault::of_tensor(&tensor.name, clause));
            };
            if matrix.weights() == 0 {
                return Err(misfit(&tensor.name, &matrix));
            }
            return Ok(Some(Taken { tensor, matrix }));
        }
        Ok(None)
    }

    /// Takes a module that is stored as one tensor. A tensor of three dimensions is a stack of
    /// experts.
    fn take_single(
        &mut self,
        role: Role,
        layer: Option<usize>,
        name: &str,
    ) -> Result<Option<Module>, Fault> {
        let Some(Taken { tensor, matrix }) = self.take(name, &WEIGHT_ENDINGS)? else {
            return Ok(None);
        };
        let mut module = Module::new(role, layer, tensor.name.clone(), matrix);
        // A convolution's shape is [channels, 1, kernel].
        if tensor.shape.len() == 3 && !role.is_convolution() {
            module.stacked = Some(tensor.shape[0]);
        }
        module.bias = self.take(name, &BIAS_ENDINGS)?.map(|bias| bias.matrix);
        Ok(Some(module))
    }

    /// Stacks the experts that are modules of their own, in the order of their numbers.
    fn take_experts(
        &mut self,
        role: Role,
        layer: Option<usize>,
        pattern: &str,
    ) -> Result<Option<Module>, Fault> {
        let mut names = Vec::new();
        let mut experts: Vec<Matrix> = Vec::new();
        loop {
            let name = pattern.replace(EXPERT_NUMBER, &experts.len().to_string());
            let Some(Taken { tensor, matrix }) = self.take(&name, &[".weight"])? else { break };
            if let Some(first) = experts.first()
                && (first.rows != matrix.rows || first.columns != matrix.columns)
            {
                return Err(misfit(&tensor.name, &matrix));
            }
            names.push(tensor.name.clone());
            experts.push(matrix);
        }
        let Some(first_name) = names.first() else { return Ok(None) };
        let mut module = Module::new(role, layer, first_name.clone(), Matrix::stacked(experts));
        module.stacked = Some(names.len());
        module.origin.tensors = names;
        Ok(Some(module))
    }
}

impl TensorPool for CheckpointTensors<'_> {
    fn take_module(
        &mut self,
        role: Role,
        layer: Option<usize>,
        model: &Hyperparameters,
    ) -> Result<Option<Module>, Fault> {
        for name in self.names_of(role, layer) {
            let has_separate_experts = name.contains(EXPERT_NUMBER);
            let found = if has_separate_experts {
                self.take_experts(role, layer, &name)?
            } else {
                self.take_single(role, layer, &name)?
            };
            let Some(mut module) = found else { continue };
            if module.stacked > Some(MOST_EXPERTS) {
                return Err(format!("it has more than {MOST_EXPERTS} experts in a layer").into());
            }
            let is_transposed = !has_separate_experts && !has_width_as_in_gguf(&module, self.width);
            let applies = |layout: &RowLayout| match layout {
                RowLayout::GateThenUp => !has_separate_experts,
                RowLayout::ExpertsEitherWay => is_transposed,
                _ => true,
            };
            let layouts = self.family.row_layouts.iter().copied().filter(applies);
            rearrange(&mut module, layouts, model)?;
            return Ok(Some(module));
        }
        Ok(None)
    }

    fn name_of(&self, role: Role, layer: Option<usize>) -> String {
        let name = self.names_of(role, layer).into_iter().next().unwrap_or_default();
        format!("{}{}.weight", self.prefix, name.replace(EXPERT_NUMBER, "0"))
    }

    fn left_over(&self) -> Option<&str> {
        let unused = self.by_bare_name.values().filter(|slot| !slot.is_used);
        unused.map(|slot| slot.tensor.name.as_str()).min()
    }
}

//! The tensors of a checkpoint's text model, found by their family's names.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use super::assemble::TensorPool;
use super::faults::{misfit, missing, stray};
use super::rearrange::rearrange;
use crate::container::Fault;
use crate::container::checkpoint::{Checkpoint, Tensor};
use crate::model::config::Config;
use crate::model::family::{EXPERT_NUMBER, Family};
use crate::model::hyperparameters::Hyperparameters;
use crate::model::module::Module;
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

/// A part of a checkpoint that its text model runs without.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Extra {
    Audio,
    MultiTokenPrediction,
}

impl Extra {
    /// Tells which extra part a tensor belongs to, if any. `mtp_layers` are the indices of the
    /// layers for multi-token prediction in the main stack.
    fn of(name: &str, mtp_layers: &Range<usize>) -> Option<Self> {
        let is_in_mtp_layer = LayerName::of(name).is_some_and(|it| mtp_layers.contains(&it.index));
        if starts_with_any(name, &["audio_", "embed_audio."]) {
            Some(Self::Audio)
        } else if name.starts_with("mtp.") || is_in_mtp_layer {
            Some(Self::MultiTokenPrediction)
        } else {
            None
        }
    }

    fn description(self) -> &'static str {
        match self {
            Self::Audio => "the audio encoder",
            Self::MultiTokenPrediction => "the layers for multi-token prediction",
        }
    }
}

fn starts_with_any(name: &str, starts: &[&str]) -> bool {
    starts.iter().any(|start| name.starts_with(start))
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
    left_out: BTreeSet<Extra>,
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

impl<'a> CheckpointTensors<'a> {
    pub fn new(
        checkpoint: &'a Checkpoint,
        family: &'static Family,
        config: &Config,
    ) -> Result<Self, Fault> {
        // DeepSeek V3 and GLM number their MTP layers on from the last ordinary one.
        let layers = (family.count_layers)(config)?;
        let mtp_count = config.get("num_nextn_predict_layers")?.unwrap_or(0);
        let mtp_layers = layers..layers.saturating_add(mtp_count);
        let drops_head = !family.has(Role::Output) && config.is_on("tie_word_embeddings")?;

        let mut by_bare_name = HashMap::new();
        let mut left_out = BTreeSet::new();
        for tensor in &checkpoint.tensors {
            let name = bare_name(&tensor.name);
            if let Some(extra) = Extra::of(name, &mtp_layers) {
                left_out.insert(extra);
                continue;
            }
            let is_unread = is_vision_tensor(name)
                || BUFFERS.iter().any(|end| name.ends_with(end))
                || (drops_head && name == "lm_head.weight");
            if is_unread {
                continue;
            }
            if by_bare_name.insert(name, TensorSlot { tensor, is_used: false }).is_some() {
                return Err(stray(&tensor.name));
            }
        }

        let name = family.names_of(Role::Embedding, None).next().unwrap_or_default() + ".weight";
        let embedding = by_bare_name.get(&*name).ok_or_else(|| missing(&name))?.tensor;
        let prefix = embedding.name.strip_suffix(&name).unwrap_or_default();
        let width = embedding.shape.last().copied().unwrap_or(0);
        Ok(Self { family, by_bare_name, prefix, width, left_out })
    }

    /// A warning that names the parts of the checkpoint that were left out, if there are any.
    pub fn caveat(&self) -> Option<String> {
        if self.left_out.is_empty() {
            return None;
        }
        let parts: Vec<_> = self.left_out.iter().map(|extra| extra.description()).collect();
        Some(format!("the model is converted without {}", parts.join(" and ")))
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
        for name in self.family.names_of(role, layer) {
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
        let name = self.family.names_of(role, layer).next().unwrap_or_default();
        format!("{}{}.weight", self.prefix, name.replace(EXPERT_NUMBER, "0"))
    }

    fn left_over(&self) -> Option<&str> {
        let unused = self.by_bare_name.values().filter(|slot| !slot.is_used);
        unused.map(|slot| slot.tensor.name.as_str()).min()
    }
}

//! Gives a checkpoint the tensors that mlx-lm's `sanitize` would, as views. They keep transformers'
//! names, and each expert is a tensor of its own: `names` says where each one goes.

use std::collections::HashSet;

use super::classes::{Head, MlxClass};
use super::config::config_for_mlx;
use crate::container::Fault;
use crate::container::checkpoint::setting::setting_of;
use crate::container::checkpoint::{Checkpoint, Dtype, Tensor};
use crate::format::Precision;
use crate::model::anatomy::{Restated, SplitOrigin, experts_of, is_conv1d, parent_of};
use crate::model::hyperparameters::{Arrangement, Rope, RopeScaling};
use crate::model::import::{MtpTensors, Readout, from_checkpoint, is_audio_tensor, is_buffer};
use crate::model::module::Module;
use crate::model::names::{LayerName, bare_name, bias_of};
use crate::model::role::Role;
use crate::model::structure::RowLayout;
use crate::model::transformer::Transformer;
use crate::model::vision::is_vision_tensor;
use crate::tensor::Matrix;

/// The endings of the norms that Qwen's hybrids store as their gain minus one.
pub(super) const SHIFTED_NORMS: [&str; 5] = [
    ".input_layernorm.weight",
    ".post_attention_layernorm.weight",
    "model.norm.weight",
    ".q_norm.weight",
    ".k_norm.weight",
];

/// The parameters that `mlx_lm.convert` does not cast.
const UNCAST: [&str; 3] = ["A_log", "e_score_correction_bias", "expert_bias"];

/// Collects the new tensors.
struct Arranger<'a> {
    source: &'a Checkpoint,
    tensors: Vec<Tensor>,
    origins: Vec<SplitOrigin<'a>>,
    /// The source's tensors that others take the place of, or that mlx-lm would refuse.
    replaced: HashSet<&'a str>,
}

pub fn arrange(source: &Checkpoint) -> Result<Restated<'_>, Fault> {
    let class = MlxClass::of(source)?;
    // The import refuses a missing or a stray tensor, as mlx-lm would. MLA is absorbed as in GGUF.
    let arrangement =
        if class.text.splits_kv_b { Arrangement::Gguf } else { Arrangement::Checkpoint };
    let model = from_checkpoint(source, &Readout::default(), arrangement).map_err(|fault| {
        fault.within(|what| {
            format!(
                "requant writes for MLX only what it can run itself, by llama.cpp's rules: {what}"
            )
        })
    })?;
    if !model.is_causal() || model.hyperparameters.lacks_output {
        return Err("mlx-lm runs only causal models with an LM head, and it is none".into());
    }

    if let Some(lack) = (class.text.lack)(&model) {
        return Err(format!("mlx-lm's {} needs {lack}", model.family.name).into());
    }

    let mut arranger =
        Arranger { source, tensors: Vec::new(), origins: Vec::new(), replaced: HashSet::new() };
    let is_tied = arranger.settle_head(&model, class.text.head)?;
    for module in model.modules() {
        arranger.split(module, &model);
    }
    let mtp = MtpTensors::of(source, model.family)?;
    let is_tower = |name: &str| is_vision_tensor(name) || is_audio_tensor(bare_name(name));
    for tensor in &source.tensors {
        let name = &*tensor.name;
        let is_unread =
            is_tower(name) || mtp.contains(name) || is_buffer(name) || is_unused(name, &model);
        if !is_unread && !arranger.replaced.contains(name) {
            arranger.tensors.push(in_mlx_form(tensor, &model, class)?);
        }
    }

    let Arranger { mut tensors, origins, .. } = arranger;
    if let Some(precision) = stated_precision(source) {
        tensors.iter_mut().for_each(|tensor| cast(tensor, precision));
    }
    tensors.sort_by_cached_key(|tensor| {
        let name = class.name_of(&tensor.name);
        (LayerName::of(&name.tensor).map(|layer| layer.index), name.tensor, name.expert)
    });
    let mut arranged = source.with_tensors(tensors);
    arranged.config = config_for_mlx(source, &model, class, is_tied)?;
    let mut warnings = Vec::new();
    if source.tensors.iter().any(|tensor| is_tower(&tensor.name)) {
        warnings.push("mlx-lm runs text alone, so the vision or audio tower is left out".into());
    }
    warnings.extend(deviations(&model, class));
    Ok(Restated { model: arranged, origins, warnings })
}

/// Where mlx-lm differs from transformers on this model, whichever tool quantizes it.
fn deviations(model: &Transformer, class: MlxClass) -> Vec<String> {
    let hyperparameters = &model.hyperparameters;
    let mut warnings = Vec::new();
    if let Some(Rope { scaling: RopeScaling::LongRope { original_context, .. }, .. }) =
        hyperparameters.rope
    {
        warnings.push(format!(
            "mlx-lm uses LongRoPE's long factors even within {original_context} tokens, so there it differs from transformers"
        ));
    }
    let own_window = hyperparameters.swa_window.filter(|_| class.text.ignores_window);
    if let Some(window) = hyperparameters.ignored_window.or(own_window)
        && window < hyperparameters.context
    {
        warnings.push(format!(
            "mlx-lm ignores its sliding window, so keep its context within {window} tokens"
        ));
    }
    warnings
}

impl<'a> Arranger<'a> {
    fn own(&self, name: &str) -> &'a Tensor {
        self.source.tensor(name).expect("a module comes from tensors of its checkpoint")
    }

    /// Drops a head that only repeats the embedding, or adds one where the class always reads it.
    /// Returns whether the embedding is to serve as the head.
    fn settle_head(&mut self, model: &Transformer, head: Head) -> Result<bool, Fault> {
        let embedding = model.embedding();
        let says_tied = model.family.config(self.source).is_on("tie_word_embeddings")?;
        let has_own_head = model.outer.get(Role::Output).is_some_and(|own| {
            let may_be_tied = says_tied || head == Head::Tied;
            !(may_be_tied && own.weights.has_values_of(&embedding.weights))
        });
        if has_own_head && head == Head::Tied {
            let family = model.family.name;
            return Err(format!(
                "it has an LM head of its own, and mlx-lm's {family} always uses the embedding"
            )
            .into());
        } else if has_own_head {
            return Ok(false);
        }
        let is_head =
            |name: &&str| matches!(bare_name(name), "lm_head.weight" | "embed_out.weight");
        self.replaced
            .extend(self.source.tensors.iter().map(|tensor| &*tensor.name).filter(is_head));
        if head == Head::Own {
            let source = self.own(&embedding.name);
            let name = String::from("lm_head.weight");
            self.origins.push(SplitOrigin {
                name: name.clone(),
                source: &source.name,
                expert: None,
            });
            self.tensors.push(Tensor { name, ..source.clone() });
        }
        Ok(head != Head::Own)
    }

    /// Adds the tensors for a module that mlx-lm holds apart from the rest of its source tensor.
    fn split(&mut self, module: &Module, model: &Transformer) {
        let source = self.own(&module.origin.tensors[0]);
        let parent = parent_of(parent_of(&source.name));
        let is_dense_granite = model.family.has_row_layout(RowLayout::MlpGateThenUp);
        match module.role {
            _ if module.is_experts() && source.shape.len() == 3 => {
                self.split_experts(module, source)
            }
            Role::KeyB | Role::ValueB => {
                let leaf = if module.role == Role::KeyB { "embed_q" } else { "unembed_out" };
                let heads = module.stacked.unwrap_or(1);
                let shape = vec![heads, module.weights.rows / heads, module.weights.columns];
                let name = format!("{parent}.{leaf}.weight");
                self.tensors.push(source.with_view(name, shape, module.weights.clone()));
                self.replaced.insert(&source.name);
            }
            Role::Gate | Role::Up | Role::Down if is_dense_granite => {
                let name =
                    format!("{}.mlp.{}.weight", parent_of(parent), projection_of(module.role));
                self.add_part(name, module.weights.clone(), source, None);
            }
            _ => {}
        }
    }

    fn split_experts(&mut self, module: &Module, source: &'a Tensor) {
        let experts = experts_of(source).unwrap_or_else(|| parent_of(&source.name).into());
        for expert in 0..module.stacked.unwrap_or(0) {
            let Module { weights, bias, .. } = module.member(expert);
            let name = |role| format!("{experts}.{expert}.{}.weight", projection_of(role));
            if module.role == Role::ExpertGateUp {
                let half = weights.rows / 2;
                self.add_part(name(Role::Gate), weights.slice(0..half), source, Some(expert));
                self.add_part(name(Role::Up), weights.slice(half..2 * half), source, Some(expert));
                continue;
            }
            if let Some(bias) = bias {
                let name = bias_of(&name(module.role));
                self.tensors.push(source.with_view(name, vec![bias.columns], bias));
            }
            self.add_part(name(module.role), weights, source, Some(expert));
        }
        let fused_bias = self.source.tensor(&format!("{}_bias", source.name));
        self.replaced.extend(fused_bias.map(|bias| &*bias.name));
    }

    fn add_part(
        &mut self,
        name: String,
        matrix: Matrix,
        source: &'a Tensor,
        expert: Option<usize>,
    ) {
        let shape = vec![matrix.rows, matrix.columns];
        self.tensors.push(source.with_view(name.clone(), shape, matrix));
        self.origins.push(SplitOrigin { name, source: &source.name, expert });
        self.replaced.insert(&source.name);
    }
}

fn projection_of(role: Role) -> &'static str {
    match role {
        Role::Gate | Role::ExpertGate => "gate_proj",
        Role::Up | Role::ExpertUp => "up_proj",
        _ => "down_proj",
    }
}

/// Whether it is the K or V of a Gemma 4 layer that reuses those of an earlier one.
fn is_unused(name: &str, model: &Transformer) -> bool {
    let Some(LayerName { index, rest, .. }) = LayerName::of(name) else { return false };
    let shares_kv = model.hyperparameters.layers.get(index).is_some_and(|layer| layer.shares_kv);
    shares_kv && ["self_attn.k_", "self_attn.v_"].iter().any(|start| rest.starts_with(start))
}

fn in_mlx_form(tensor: &Tensor, model: &Transformer, class: MlxClass) -> Result<Tensor, Fault> {
    let Some(matrix) = tensor.matrix() else { return Ok(tensor.clone()) };
    let name = tensor.name.clone();
    Ok(match tensor.shape[..] {
        // MLX's convolutions have their channels last. With one input channel the bytes are the same.
        [channels, 1, kernel] => Tensor { shape: vec![channels, kernel, 1], ..tensor.clone() },
        [inputs, outputs]
            if model.family.has_row_layout(RowLayout::Conv1d) && is_conv1d(tensor) =>
        {
            tensor.with_view(name, vec![outputs, inputs], matrix.transposed())
        }
        [_] if class.text.adds_one_to_norms && is_shifted_norm(&class.name_of(&name).tensor) => {
            with_added(tensor, &matrix, 1.0)?
        }
        _ => tensor.clone(),
    })
}

pub(super) fn is_shifted_norm(name_in_mlx: &str) -> bool {
    SHIFTED_NORMS.iter().any(|ending| name_in_mlx.ends_with(ending))
}

/// The vector plus a constant, rounded to its own precision.
pub(super) fn with_added(tensor: &Tensor, vector: &Matrix, addend: f32) -> Result<Tensor, Fault> {
    let values = vector.read_all(&tensor.name);
    let values = values.map_err(|_| Fault::of_tensor(&tensor.name, "holds NaN or infinity"))?;
    let sums = Vec::from_iter(values.iter().map(|value| value + addend));
    let view = vector.with_values(&sums).cast(vector.format);
    Ok(tensor.with_view(tensor.name.clone(), tensor.shape.clone(), view))
}

/// The precision that `mlx_lm.convert` casts to. It does not read a `dtype` at the top level.
fn stated_precision(source: &Checkpoint) -> Option<Precision> {
    let of_text_model = || source.config.get("text_config")?["dtype"].as_str();
    let name = setting_of(&source.config, "torch_dtype").ok()?.or_else(of_text_model)?;
    Precision::from_torch_name(name)
}

fn cast(tensor: &mut Tensor, to: Precision) {
    let is_exempt = UNCAST.iter().any(|ending| tensor.name.ends_with(ending));
    if tensor.dtype == Dtype::from(to) || is_exempt {
        return;
    }
    if let Some(matrix) = tensor.matrix().filter(|matrix| matrix.format.is_float()) {
        *tensor =
            tensor.with_view(tensor.name.clone(), tensor.shape.clone(), matrix.cast(to.format()));
    }
}

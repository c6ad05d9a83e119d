//! The numbers in a family's formulas, whether its file gives them or its code has them built in.

use crate::model::{Role, RopeScaling, SIGMOID, Transformer};

pub struct Constants {
    pub embedding_scale: f32,
    pub attention_scale: f32,
    pub attention_cap: Option<f32>,
    /// Of the sliding layers.
    pub window: usize,
    pub normalizes_values: bool,
    /// Attention and the feed-forward both read the layer's input.
    pub is_parallel: bool,
    pub residual_scale: f32,
    pub routing: Routing,
    pub logit_divisor: f32,
    pub logit_cap: Option<f32>,
}

pub struct Routing {
    pub experts_used: usize,
    /// In the place of a softmax over the experts.
    pub is_sigmoid: bool,
    /// Into how many groups the experts fall, and from how many of those a token chooses.
    pub groups: Option<[usize; 2]>,
    /// The weights of the chosen experts add up to 1.
    pub normalizes: bool,
    pub scale: f32,
}

impl Constants {
    pub fn of(model: &Transformer) -> Self {
        let (hyperparameters, architecture) = (&model.hyperparameters, model.family.architecture);
        // In GGUF a scale or a cap of 0 stands for none.
        let given = |key| hyperparameters.number(key).filter(|&it| it > 0.0);
        let count = |key| given(key).map(|it| it.ceil() as usize);
        let (heads, width) = (hyperparameters.heads(), model.width() as f32);
        let query_len = match (architecture, model.layers.len()) {
            ("gemma4", _) => 1.0,
            ("gemma2", 46) | ("gemma3", 62) => width / heads.queries as f32,
            _ => heads.len as f32,
        };
        let yarn = match hyperparameters.rope.as_ref().map(|it| &it.scaling) {
            Some(RopeScaling::Yarn { factor, .. }) => {
                1.0 + given("rope.scaling.yarn_log_multiplier").unwrap_or(0.0) * factor.ln() as f32
            }
            _ => 1.0,
        };
        let normalizes = !matches!(architecture, "qwen2moe" | "deepseek2" | "glm4moe");
        let routing = Routing {
            experts_used: hyperparameters.experts_used,
            is_sigmoid: count("expert_gating_func")
                .map_or(model.family.has(Role::RouterBias), |it| it == SIGMOID as usize),
            groups: count("expert_group_count")
                .zip(count("expert_group_used_count"))
                .map(Into::into)
                .filter(|&[all, _]: &[_; 2]| all > 1),
            normalizes: normalizes || given("expert_weights_norm").is_some(),
            scale: given("expert_weights_scale").unwrap_or(1.0),
        };
        Self {
            embedding_scale: if architecture.starts_with("gemma") {
                width.sqrt()
            } else {
                given("embedding_scale").unwrap_or(1.0)
            },
            attention_scale: given("attention.scale").unwrap_or(yarn * yarn / query_len.sqrt())
                * hyperparameters.score_factor.unwrap_or(1.0),
            attention_cap: given("attn_logit_softcapping").filter(|_| architecture == "gemma2"),
            window: count("attention.sliding_window").unwrap_or(usize::MAX),
            normalizes_values: architecture == "gemma4",
            is_parallel: given("use_parallel_residual").is_some(),
            residual_scale: given("residual_scale").unwrap_or(1.0),
            routing,
            logit_divisor: given("logit_scale").unwrap_or(1.0),
            logit_cap: given("final_logit_softcapping"),
        }
    }
}

//! ModernBERT (Warner et al., 2024): a pre-norm encoder with RoPE and GeGLU, in which two of every
//! three layers see only the tokens nearby.

use serde_json::json;

use super::common::{DECODER, GELU};
use crate::container::Problem;
use crate::model::config::Config;
use crate::model::family::{Biases, Family, ModuleNames};
use crate::model::hyperparameters::{Hyperparameters, Mixer};
use crate::model::pooling::Pooling;
use crate::model::role::Role;
use crate::model::structure::{
    AttentionKind, AttentionMask, Classifier, Ffn, LayerPattern, Norm, NormPlacement,
};

const NAMES: ModuleNames = &[
    (Role::Embedding, "embeddings.tok_embeddings"),
    (Role::EmbeddingNorm, "embeddings.norm"),
    (Role::FinalNorm, "final_norm"),
    (Role::ClassifierDense, "head.dense"),
    (Role::ClassifierNorm, "head.norm"),
    (Role::ClassifierOutput, "classifier"),
    (Role::AttentionNorm, "attn_norm"),
    (Role::Qkv, "attn.Wqkv"),
    (Role::AttentionOutput, "attn.Wo"),
    (Role::FfnNorm, "mlp_norm"),
    (Role::GateUp, "mlp.Wi"),
    (Role::Down, "mlp.Wo"),
];

const PERIOD: usize = 3;

pub const MODERN_BERT: Family = Family {
    name: "ModernBERT",
    model_type: "modernbert",
    architecture: "modern-bert",
    norm: Norm::LayerWithoutBias,
    norm_placement: NormPlacement::PreExceptFirst,
    mask: AttentionMask::Bidirectional,
    attention: AttentionKind::MultiHead,
    layer_pattern: LayerPattern::SlidingAfterFull { period: PERIOD },
    ffn: Ffn::GeGlu,
    classifier: Classifier::GeluOfMean,
    modules: &[NAMES],
    biases: Biases::Required(&[Role::ClassifierOutput]),
    epsilon_key: "norm_eps",
    defaults: || {
        json!({
            "num_hidden_layers": 22, "num_attention_heads": 12, "max_position_embeddings": 8192,
            "norm_eps": 1e-5, "rope_theta": 160_000, "rope_local_base_freq": 10_000,
            "local_attention": 128, "global_attn_every_n_layers": PERIOD,
            "classifier_pooling": "cls",
        })
    },
    // transformers scales the RoPE of the sliding layers too, and llama.cpp does not.
    built_in: || json!({ "hidden_activation": GELU, "partial_rotary_factor": 1, "rope_scaling": null }),
    configure: |config, model| {
        read_local_layers(config, model)?;
        if model.pooling == Pooling::Rank {
            let built_in = json!({ "classifier_pooling": "mean", "classifier_activation": GELU });
            config.check_built_in(built_in)?;
        }
        Ok(())
    },
    ..DECODER
};

fn read_local_layers(config: &Config, model: &mut Hyperparameters) -> Result<(), Problem> {
    model.swa_window = match config.need("local_attention")? {
        0 => return Err("its local_attention is 0".into()),
        tokens => Some(tokens),
    };
    let count = model.layers.len();
    let repeating = |period: usize| -> Vec<_> {
        let mixer =
            |index: usize| if index.is_multiple_of(period) { Mixer::Full } else { Mixer::Sliding };
        (0..count).map(mixer).collect()
    };
    let mixers = match config.get::<Vec<&str>>("layer_types")? {
        Some(_) => config.mixers(count, Mixer::Sliding, PERIOD)?,
        None => repeating(config.need("global_attn_every_n_layers")?),
    };
    model.set_mixers(mixers.clone());
    if mixers != repeating(model.period_from_first_layer()) {
        let obstacle = "its layer_types do not start with full attention and repeat, and llama.cpp needs them to";
        model.conversion_obstacles.push(obstacle.into());
    }
    Ok(())
}

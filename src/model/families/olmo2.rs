//! Ai2's OLMo 2 and 3. Their norms follow attention and the FFN, and Q and K are normalized across
//! all heads.

use serde_json::json;

use super::common::{self, ATTENTION, DECODER, MLP, OUTER, POST_ATTENTION_NORM, QK_NORMS};
use crate::model::family::{Family, LmHead, ModuleNames};
use crate::model::role::Role;
use crate::model::structure::{LayerPattern, NormPlacement, QkNorm};

const POST_FFN_NORM: ModuleNames = &[(Role::FfnPostNorm, "post_feedforward_layernorm")];

/// Every n-th layer of OLMo 3 has full attention.
const OLMO3_PERIOD: usize = 4;

pub const OLMO2: Family = Family {
    name: "OLMo 2",
    model_type: "olmo2",
    architecture: "olmo2",
    norm_placement: NormPlacement::AfterBranch,
    qk_norm: QkNorm::AcrossHeads,
    modules: &[OUTER, ATTENTION, QK_NORMS, POST_ATTENTION_NORM, MLP, POST_FFN_NORM],
    lm_head: LmHead::Required,
    allows_any_head_dim: false,
    defaults: || {
        json!({
            "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048,
            "rms_norm_eps": 1e-5,
        })
    },
    ..DECODER
};

pub const OLMO3: Family = Family {
    name: "OLMo 3",
    model_type: "olmo3",
    layer_pattern: LayerPattern::SlidingUnscaled { period: OLMO3_PERIOD },
    defaults: || {
        common::merged((OLMO2.defaults)(), json!({ "rope_theta": 5e5, "sliding_window": 4096 }))
    },
    configure: |config, model| common::read_periodic_sliding_layers(config, model, OLMO3_PERIOD),
    ..OLMO2
};

//! Folds a factor on the attention scores into a norm's gains, because GGUF has no key for it.

use super::faults::not_finite;
use crate::container::Fault;
use crate::model::role::{Half, Role};
use crate::model::transformer::Transformer;

/// Q's own norm takes the factor if there is one. Otherwise the norm before attention takes its
/// square root, which scales Q, K and V. The norm after attention then cancels the scale of V.
pub fn fold_score_correction(model: &mut Transformer) -> Result<(), Fault> {
    let Some(correction) = model.hyperparameters.scales.score_correction.take() else {
        return Ok(());
    };
    let has_norm_after = model.family.norm_placement.after(Half::Mixer).is_some();
    for layer in &mut model.layers {
        let has_biases = layer.iter().any(|module| module.bias.is_some());
        let (role, factor) = if layer.has(Role::QueryNorm) {
            (Role::QueryNorm, correction)
        } else if has_norm_after && !has_biases {
            (Role::AttentionNorm, correction.sqrt())
        } else {
            return Err("llama.cpp cannot have its query_pre_attn_scalar beside biases".into());
        };
        for norm in layer.iter_mut().filter(|module| module.role == role) {
            let gains = norm.weights.read_all(&norm.name).map_err(|_| not_finite(&norm.name))?;
            let gains: Vec<_> = gains.iter().map(|gain| gain * factor).collect();
            norm.weights = norm.weights.with_values(&gains);
        }
    }
    Ok(())
}

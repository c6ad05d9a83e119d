//! The two programs that read ComfyUI's markers. Both multiply with comfy-kitchen's kernels.

use super::assignment::QuantizedModel;
use super::interface::{Answer, Loader};
use crate::model::denoiser::FoundDenoiser;

/// ComfyUI finds a model by the names of its maker's own checkpoint.
pub struct ComfyUiOps;

impl Loader for ComfyUiOps {
    fn name(&self) -> &'static str {
        "ComfyUI"
    }

    fn answer(&self, model: &QuantizedModel) -> Answer {
        let architecture = FoundDenoiser::in_checkpoint(model.anatomy.model).architecture;
        match architecture.gguf_name {
            _ if !architecture.is_known() => Answer::Untested,
            Some(_) => Answer::Loads,
            None => Answer::Objects(architecture.objection_to_names()),
        }
    }
}

/// diffusers' `from_single_file`, with a `ComfyQuantizationConfig`.
pub struct ComfyQuantizer;

impl Loader for ComfyQuantizer {
    fn name(&self) -> &'static str {
        "diffusers"
    }

    fn answer(&self, model: &QuantizedModel) -> Answer {
        let FoundDenoiser { architecture, wrapper } =
            FoundDenoiser::in_checkpoint(model.anatomy.model);
        if architecture.is_tested_in_diffusers && wrapper.is_empty() {
            Answer::Loads
        } else if architecture.gguf_name.is_none() || model.anatomy.is_diffusion {
            Answer::Untested
        } else {
            Answer::Declines
        }
    }
}

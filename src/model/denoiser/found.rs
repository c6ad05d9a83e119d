//! Finds the denoiser in a checkpoint, which may hold its VAE and its text encoders too.

use super::architectures::{ARCHITECTURES, Architecture, UNKNOWN};
use crate::container::checkpoint::Checkpoint;
use crate::model::name_parts::NameParts;

/// What ComfyUI and the trainers put before a denoiser's own names.
const WRAPPERS: [&str; 5] = ["model.diffusion_model.", "", "diffusion_model.", "model.", "net."];

const OTHER_COMPONENTS: NameParts = NameParts {
    anywhere: &[],
    at_start: &[
        "vae.",
        "audio_vae.",
        "vocoder.",
        "first_stage_model.",
        "text_encoders.",
        "cond_stage_model.",
        "conditioner.",
    ],
};

/// The tensors beside a whole checkpoint's components that tell ComfyUI what the denoiser predicts.
const FLAGS: NameParts = NameParts { anywhere: &[], at_start: &["v_pred", "ztsnr", "edm_"] };

/// Every denoiser is told its time step, by layers with such names.
const TIME_STEP_LAYERS: NameParts = NameParts::anywhere(&[
    "time_in",
    "time_emb",
    "time_text_emb",
    "timestep",
    "t_embedder",
    "adaln",
    "adaLN",
    "modulation",
]);

const ADAPTER_PARTS: NameParts =
    NameParts::anywhere(&[".lora_A.", ".lora_down.", ".lora.down.", ".lokr_w1", ".hada_w1"]);

pub struct FoundDenoiser {
    pub architecture: &'static Architecture,
    /// What comes before the denoiser's own names.
    pub wrapper: &'static str,
}

impl FoundDenoiser {
    /// Any model gives one, if only of the unknown architecture.
    pub fn in_checkpoint(model: &Checkpoint) -> Self {
        for wrapper in WRAPPERS {
            let has = |start: &&str| model.has_tensor_starting_with(&format!("{wrapper}{start}"));
            let fits = |known: &&Architecture| known.signature.iter().all(has);
            if let Some(architecture) = ARCHITECTURES.iter().find(fits) {
                return Self { architecture, wrapper };
            }
        }
        let is_wrapped = model.has_tensor_starting_with(WRAPPERS[0]);
        Self { architecture: &UNKNOWN, wrapper: if is_wrapped { WRAPPERS[0] } else { "" } }
    }

    /// Whether the checkpoint holds a denoiser, of any architecture, and is not a language model.
    pub fn is_in(model: &Checkpoint) -> bool {
        !model.config.contains_key("model_type")
            && (Self::in_checkpoint(model).architecture.is_known()
                || model.tensors.iter().any(|tensor| TIME_STEP_LAYERS.occur_in(&tensor.name)))
    }

    /// Refuses a LoRA, whose tensors have the names of a denoiser's.
    pub fn check_is_no_adapter(model: &Checkpoint) -> Result<(), &'static str> {
        if model.tensors.iter().any(|tensor| ADAPTER_PARTS.occur_in(&tensor.name)) {
            return Err(
                "it is a LoRA, which ComfyUI applies as floats; quantize the model that it is for",
            );
        }
        Ok(())
    }

    /// The tensor's name within the denoiser. None if it belongs to another component.
    pub fn own_name<'a>(&self, name: &'a str) -> Option<&'a str> {
        if FLAGS.occur_in(name) {
            return Some(name);
        }
        name.strip_prefix(self.wrapper).filter(|_| !OTHER_COMPONENTS.occur_in(name))
    }
}

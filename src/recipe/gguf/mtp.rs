//! The formats of the layers for multi-token prediction (MTP). They do not run in an ordinary
//! forward pass, so no imatrix or calibration has entries for them, and no KL divergence shows
//! their damage. Only the share of accepted drafts does, and that falls below 4 bits.

use std::collections::BTreeSet;

use super::choice::GgufChoice;
use crate::container::gguf::GgufTensor;
use crate::format::Format;
use crate::model::LayerName;
use crate::recipe::catalog::FileType;
use crate::recipe::options::GgufOptions;
use crate::recipe::reason::Reason;

/// The numbers of a model's MTP layers.
pub fn mtp_layers(tensors: &[GgufTensor]) -> BTreeSet<usize> {
    let names = tensors.iter().map(GgufTensor::name);
    names
        .filter(|name| name.contains(".nextn."))
        .filter_map(|name| LayerName::in_gguf(&name))
        .collect()
}

pub struct MtpFormats {
    layers: BTreeSet<usize>,
    file_type: FileType,
    /// Whether these formats take the place of every choice of the mix. Otherwise they replace only
    /// those on which llama-quantize would fail.
    replace_mix: bool,
    /// The format of the routed experts, which hold nearly all of such a layer's weights.
    experts: Format,
}

impl MtpFormats {
    pub fn new(tensors: &[GgufTensor], file_type: FileType, options: &GgufOptions) -> Self {
        let base = file_type.base();
        let bytes_of = |format: Format| format.bytes_for(Format::Q4_K.geometry().block_len);
        let is_small = options.size_limit.is_some() || bytes_of(base) <= bytes_of(Format::Q4_K);
        Self {
            layers: mtp_layers(tensors),
            file_type,
            replace_mix: options.fixes_mtp_formats && !options.pure && base.is_quantized(),
            experts: if is_small { Format::Q4_K } else { Format::Q8_0 },
        }
    }

    /// The format to take in the place of this choice, if any. What the user has chosen stays.
    pub fn instead_of(&self, choice: &GgufChoice, has_entry: bool) -> Option<Format> {
        let tensor = choice.tensor;
        let name = tensor.name();
        if !self.layers.contains(&LayerName::in_gguf(&name)?) {
            return None;
        }
        let is_ruinous = self.file_type.needs_importance_for(choice.to) && !has_entry;
        let is_replaced = match choice.reason.chooser() {
            Reason::BaseType | Reason::Mix(_) => self.replace_mix || is_ruinous,
            Reason::Copied { .. } => is_ruinous,
            _ => false,
        };
        if !is_replaced {
            return None;
        }
        let wanted = if name.contains("_exps.") { self.experts } else { Format::Q8_0 };
        let fitting =
            [wanted, Format::Q8_0].into_iter().find(|format| format.fits(tensor.shape[0]));
        let bytes_of = |format: &Format| format.bytes_for(tensor.weights());
        // A tensor that is smaller already would only grow.
        [tensor.format(), fitting.unwrap_or(Format::F16)].into_iter().min_by_key(bytes_of)
    }
}

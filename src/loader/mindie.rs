//! MindIE-SD, which runs PyTorch models on Huawei's Ascend NPUs.

use super::assignment::QuantizedModel;
use super::interface::{Answer, Loader};
use crate::error::terms::LAYOUT;

const NAME: &str = "MindIE-SD";

/// MindIE-SD reads the scales of dual-scale MXFP4 in pairs, so a row has to hold whole pairs of
/// groups.
pub const DUAL_SCALE_ROW_UNIT: usize = 64;

pub struct MindIe;

impl Loader for MindIe {
    fn name(&self) -> &'static str {
        NAME
    }

    /// MindIE-SD replaces the `nn.Linear` modules of whatever model it is given, so the
    /// `model_type` does not matter.
    fn answer(&self, model: &QuantizedModel) -> Answer {
        if model.anatomy.is_conv1d {
            Answer::Objects(format!(
                "{NAME} has no quantized Conv1D modules; choose nf4, without {LAYOUT}"
            ))
        } else {
            Answer::Loads
        }
    }
}

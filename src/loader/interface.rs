//! What requant asks of each loader.

use super::assignment::QuantizedModel;
use crate::container::Problem;
use crate::format::Rtn;
use crate::format::scheme::Scheme;
use crate::model::anatomy::Anatomy;

/// One program's code for one layout. A program that reads two layouts implements it twice.
pub trait Loader: Sync {
    /// As the summary of a job names the program.
    fn name(&self) -> &'static str;

    /// Whether it reads this format, in a model that suits it.
    fn reads(&self, _scheme: Scheme, _format: Rtn) -> bool {
        true
    }

    /// Whether it runs Q, K and V as one layer, and so gate and up, and all the experts of an MoE
    /// layer. Each such group then needs one format.
    fn fuses_layers(&self) -> bool {
        false
    }

    /// For a model that has at least one quantized weight.
    fn answer(&self, model: &QuantizedModel) -> Answer;
}

/// Whether a program loads a model.
pub enum Answer {
    Loads,
    /// Nothing speaks against it, but no test has loaded this `model_type`.
    Untested,
    /// No, and the user would want to know why. The text also names a way out.
    Objects(Problem),
    /// No, and there is nothing to say: the model is not for this program.
    Declines,
}

impl Answer {
    /// For a program that is tested with each `model_type` in turn. Weights without a config have
    /// no type to test.
    pub fn loads_if_tested(anatomy: &Anatomy) -> Self {
        if anatomy.is_tested || anatomy.model.config.is_empty() {
            Self::Loads
        } else {
            Self::Untested
        }
    }
}

/// Why a weight has to stay float, although its layout takes others of its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// No loader of the layout reads these experts quantized.
    UnreadExperts,
    /// The program of this name reads the module only in floating point.
    OnlyFloatIn(&'static str),
}

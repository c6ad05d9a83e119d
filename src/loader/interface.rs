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

    /// Whether the loader supports this format, in a model that it otherwise supports.
    fn reads(&self, _scheme: Scheme, _format: Rtn) -> bool {
        true
    }

    /// Whether the loader fuses Q, K and V into one layer, and likewise gate and up, and all the
    /// experts of an MoE layer. Each such group then needs one format.
    fn fuses_layers(&self) -> bool {
        false
    }

    /// Says whether the loader loads this model, which has at least one quantized weight.
    fn answer(&self, model: &QuantizedModel) -> Answer;
}

/// Whether a program loads a model.
pub enum Answer {
    Loads,
    /// Nothing speaks against it, but no test has loaded this `model_type`.
    Untested,
    /// The program cannot load it, for a reason that the user should be told. The text also says
    /// how to avoid that.
    Objects(Problem),
    /// The program cannot load it, and no message is needed, since the model is not meant for this
    /// program.
    Declines,
}

impl Answer {
    /// Answers yes if requant's tests have loaded the model's `model_type`, and otherwise that it
    /// is untested. Weights without a config have no type to test.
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

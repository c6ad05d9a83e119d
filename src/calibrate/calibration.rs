//! Where statistics come from: a text that the model is run over, or a file.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};

use super::input::{Demand, Input, Needs, WeightName};
use super::recorded::Recorded;
use crate::container::Container;
use crate::error::Error;
use crate::error::Result;
use crate::error::terms::STATS;
use crate::model::{Arrangement, Group};
use crate::runtime::open_model;
use crate::runtime::{Sampling, Text};

pub enum CalibrationSource {
    Text {
        /// The text's file, or None for the built-in text.
        path: Option<PathBuf>,
        sampling: Sampling,
    },
    Stats(PathBuf),
    Imatrix(PathBuf),
}

pub enum Calibration {
    Text {
        text: Box<Text>,
        /// The input of each weight, by the tensor's name and the index of the expert or head
        /// within it.
        inputs: HashMap<(String, Option<usize>), Input>,
    },
    Recorded(Box<Recorded>),
}

impl Calibration {
    /// Opens the text or the file of statistics, and matches it to `model`.
    pub fn open(model: &Container, source: &CalibrationSource) -> Result<Self> {
        Ok(match source {
            CalibrationSource::Text { path, sampling } => {
                let text = Text::open(model, Arrangement::Checkpoint, path.as_deref(), sampling);
                Self::over(text.map_err(|error| with_advice(error, model))?)?
            }
            CalibrationSource::Stats(path) => Self::Recorded(Recorded::stats(path, model)?.into()),
            CalibrationSource::Imatrix(path) => {
                Self::Recorded(Recorded::imatrix(path, model)?.into())
            }
        })
    }

    pub fn over(text: Text) -> Result<Self> {
        text.check_is_varied()?;
        let mut inputs = HashMap::new();
        for group in Group::all(&text.model) {
            for id in group.inputs() {
                for module in group.modules {
                    let (tensor, member) = module.origin.locate(id.member);
                    inputs.insert((tensor.into(), member), Input::in_text(&text, group, id));
                }
            }
        }
        Ok(Self::Text { text: text.into(), inputs })
    }

    pub fn text(&self) -> Option<&Text> {
        match self {
            Self::Text { text, .. } => Some(text),
            Self::Recorded(_) => None,
        }
    }

    pub fn path(&self) -> &Path {
        match self {
            Self::Text { text, .. } => &text.path,
            Self::Recorded(recorded) => recorded.source.path(),
        }
    }

    /// Describes the weight's input, or returns None if the calibration has nothing for it. It is
    /// an error if a file's entry does not have this many `columns`.
    pub fn input_of(&self, weight: WeightName, columns: usize) -> Result<Option<Input>> {
        match self {
            Self::Text { inputs, .. } => {
                Ok(inputs.get(&(weight.tensor.into(), weight.member)).copied())
            }
            Self::Recorded(recorded) => recorded.input_of(weight, columns),
        }
    }

    /// The weight's imatrix entry, if a file has one for it.
    pub fn recorded_mean_squares(
        &self,
        weight: WeightName,
        columns: usize,
    ) -> Result<Option<Vec<f32>>> {
        let Self::Recorded(recorded) = self else { return Ok(None) };
        let Some(input) = recorded.input_of(weight, columns)? else { return Ok(None) };
        let demand = Demand { tensor: weight.tensor, input, needs: Needs::MeanSquares };
        Ok(Some(recorded.read(demand)?.mean_squares.to_vec()))
    }
}

impl Hash for Calibration {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            Self::Text { text, .. } => (&text.tokens, &text.model).hash(state),
            Self::Recorded(recorded) => recorded.source.hash(state),
        }
    }
}

fn with_advice(mut error: Error, model: &Container) -> Error {
    if let Error::Input { problem, .. } = &mut error
        && open_model(model, Arrangement::Checkpoint).is_err()
    {
        *problem += &format!("; {STATS} serves a model that requant cannot run");
    }
    error
}

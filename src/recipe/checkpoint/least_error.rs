//! Chooses between integers and floats for `mixed_fp4` and `mixed_fp8`, by encoding a sample in
//! both and comparing the errors.

use std::collections::BTreeMap;

use rayon::prelude::*;

use super::choice::Choice;
use super::fused::{FusedLayer, Members};
use super::settings::Settings;
use crate::backend::effort::Effort;
use crate::container::checkpoint::Tensor;
use crate::error::Result;
use crate::format::Format;
use crate::format::scheme::{self, Granularity, Method, Number};
use crate::layout::Layout;
use crate::loader::Quantized;
use crate::method::{Trial, sample_rows};
use crate::recipe::reason::Reason;

/// The weights that have to get the same format.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Pool<'a> {
    /// transformers wants one format for the experts of all layers.
    AllExperts,
    Fused(FusedLayer),
    Alone(&'a str),
}

impl<'a> Pool<'a> {
    fn of(tensor: &'a Tensor) -> Self {
        match FusedLayer::of(tensor) {
            Some(layer) if layer.members == Members::Experts => Self::AllExperts,
            Some(layer) => Self::Fused(layer),
            None => Self::Alone(&tensor.name),
        }
    }
}

/// A weight that may still get either of two formats.
struct Contest<'c, 'a> {
    choice: &'c mut Choice<'a>,
    integers: Quantized,
    floats: Quantized,
}

/// The errors of the two formats. They are squared and relative, so that each weight of a pool
/// counts equally.
#[derive(Default)]
struct Errors {
    of_integers: f64,
    of_floats: f64,
}

pub fn choose(choices: &mut [Choice], settings: &Settings) -> Result<()> {
    let Settings { layout, effort, .. } = *settings;
    let mut pools = BTreeMap::<_, Vec<Contest>>::new();
    for contest in choices.iter_mut().filter_map(|choice| Contest::of(choice, layout)) {
        let key = (Pool::of(contest.choice.tensor), contest.integers.type_name);
        pools.entry(key).or_default().push(contest);
    }
    pools.into_par_iter().try_for_each(|(_, pool)| settle(pool, layout, effort))
}

fn settle(pool: Vec<Contest>, layout: &dyn Layout, effort: Effort) -> Result<()> {
    let errors = pool.par_iter().map(|contest| contest.errors(layout, effort));
    let errors: Vec<_> = errors.collect::<Result<_>>()?;
    let of_integers: f64 = errors.iter().map(|errors| errors.of_integers).sum();
    let of_floats: f64 = errors.iter().map(|errors| errors.of_floats).sum();
    let takes_floats = of_floats.total_cmp(&of_integers).is_lt();
    for Contest { choice, integers, floats } in pool {
        choice.to = Some(if takes_floats { floats } else { integers });
        choice.reason = Reason::LeastError(choice.reason.clone().into());
    }
    Ok(())
}

impl<'c, 'a> Contest<'c, 'a> {
    fn of(choice: &'c mut Choice<'a>, layout: &dyn Layout) -> Option<Self> {
        let open = choice.to.filter(|to| to.scheme.method() == Method::BestOfIntAndFloat)?;
        let int_scheme = open.scheme.with_weights(|weights| weights.method = Method::Rounding);
        let float_scheme = match open.scheme.weights()?.format {
            Number::Int(4) => scheme::MXFP4,
            _ => scheme::weights(scheme::E4M3, Granularity::Channel),
        };
        let float_format = layout.format(float_scheme, open.format.precision)?;
        Some(Self {
            choice,
            integers: Quantized { scheme: int_scheme, ..open },
            floats: Quantized { scheme: float_scheme, format: float_format, ..open },
        })
    }

    fn errors(&self, layout: &dyn Layout, effort: Effort) -> Result<Errors> {
        let tensor = self.choice.tensor;
        let Some(matrix) = tensor.matrix() else { return Ok(Errors::default()) };
        let sample = sample_rows(&tensor.name, &matrix)?;
        let trial = Trial {
            prefers_high_effort: matches!(effort, Effort::High | Effort::Best),
            ..Trial::new(&sample, matrix.columns)
        };
        let error = |to: Quantized| {
            let fits = layout.grouping(tensor, to).fits(tensor);
            if fits { trial.error(Format::Rtn(to.format)) } else { f64::INFINITY }
        };
        Ok(Errors { of_integers: error(self.integers), of_floats: error(self.floats) })
    }
}

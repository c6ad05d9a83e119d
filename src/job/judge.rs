//! Checks the calibrated outputs before they are committed. A model that is fitted to a narrow text
//! can be nearly exact on that text and ruined on any other. So each output is run on other kinds
//! of text, and compared with its rival: the same formats with no calibration.

use super::written::OutputPlace;
use crate::backend::fake_quant::Scale;
use crate::backend::gpu::Gpu;
use crate::calibrate::{CalibratedTensors, Cost, Schedule};
use crate::error::terms::CALIBRATION;
use crate::error::{Error, Result};
use crate::io::{OutputFile, StagedFile};
use crate::model::{Purpose, Transformer};
use crate::progress::{Meter, Stage};
use crate::runtime::{Agreement, Pass, Predictor, Scores, Text, Tokens, score};

/// An output is refused if its loss is significantly higher than its uncalibrated rival's, and over
/// this many times as high. The margin allows for two good quantizations differing by several
/// percent, and for a model that is fitted to one domain losing a little on others.
const MOST_LOSS_RATIO: f64 = 1.25;

/// How many standard errors make a difference significant. The tokens of a chunk are not
/// independent, so the usual two would be too few.
const SIGNIFICANT: f64 = 3.0;

/// The figure that a kind of model is judged by. Its limits are [losses](Agreement::loss).
struct Measure {
    name: &'static str,
    /// Whether the figure is 1 − the loss, so that more is better.
    is_similarity: bool,
    /// A loss that nobody would notice. An output this close to its source is not compared with a
    /// rival.
    negligible: f64,
    /// An output with no rival to compare with gets a warning if its loss is at least this.
    ruinous: f64,
}

const KLD: Measure = Measure { name: "KLD", is_similarity: false, negligible: 0.001, ruinous: 1.0 };
const COSINE: Measure =
    Measure { name: "cosine of embeddings", is_similarity: true, negligible: 1e-4, ruinous: 0.2 };
const CORRELATION: Measure = Measure { name: "correlation of scores", ..COSINE };

pub struct Judge<'a> {
    pub schedule: &'a Schedule,
    pub text: &'a Text,
    /// Where each output of the plan is, or None for one that is not checked.
    pub outputs: &'a [Option<OutputPlace>],
}

/// The results of the checks. Each list of figures has an entry for each output, or is empty.
#[derive(Default)]
pub struct Findings {
    pub held_out: Vec<Option<Agreement>>,
    pub other_text: Vec<Option<Agreement>>,
    pub uncalibrated: Vec<Option<Agreement>>,
    pub warnings: Vec<String>,
}

/// A text and the source's predictions on it, against which any number of models can be scored.
struct Exam<'a> {
    tokens: &'a Tokens,
    source: Predictor<'a>,
    gpu: Option<&'a Gpu>,
    meter: &'a Meter<'a>,
}

/// How an output compares with its uncalibrated rival.
#[derive(Debug, PartialEq)]
enum Verdict {
    NoWorse,
    /// The loss is significant but small, or large but possibly noise.
    Doubtful,
    ClearlyWorse,
}

impl Judge<'_> {
    pub fn cost(&self) -> Cost {
        let Text { model, tokens, .. } = self.text;
        let outputs = self.outputs.iter().flatten().count();
        let mut cost = Cost::default();
        if outputs == 0 {
            return cost;
        }
        if tokens.held_out > 0 {
            cost.add(&Cost::of_predicting(model, &tokens.only_held_out(), 1 + outputs));
        }
        if let Ok(other_text) = &self.text.for_judging {
            let rivals = if self.text.is_built_in { 0 } else { outputs };
            cost.add(&Cost::of_predicting(model, other_text, 1 + outputs + rivals));
            if rivals > 0 {
                cost.add(&Cost::of_rounding(self.schedule));
            }
        }
        cost
    }

    /// The most steps of progress that the checks report, at one for each token that passes a
    /// layer.
    pub fn steps(&self) -> u64 {
        let outputs = self.outputs.iter().flatten().count();
        let rivals = if self.text.is_built_in { 0 } else { outputs };
        let held_out = self.text.tokens.held_out().len();
        let other_text = self.text.for_judging.as_ref().map_or(0, |tokens| tokens.ids.len());
        let tokens = held_out * (1 + outputs) + other_text * (1 + outputs + rivals);
        (tokens * self.text.model.layers.len()) as u64
    }

    /// Runs the checks, and fails if calibration has made an output clearly worse. `planned`
    /// describes the output files, and `staged` holds their bytes.
    pub fn run(
        &self,
        planned: &[OutputFile],
        staged: &[StagedFile],
        gpu: Option<&Gpu>,
        meter: &Meter,
    ) -> Result<Findings> {
        let mut findings = Findings::default();
        if self.outputs.iter().all(Option::is_none) {
            return Ok(findings);
        }
        let mut models = Vec::new();
        for place in self.outputs {
            let Some(place) = place else {
                models.push(None);
                continue;
            };
            let opened = place.open(planned, staged, &self.text.readout);
            let output = place.path.display();
            match &opened {
                Ok(_) => {}
                Err(Error::Input { .. }) => findings.warnings.push(format!(
                    "{output} was not checked on other text, since requant cannot run it as its loader would; test it in that loader before you rely on it"
                )),
                Err(error) => {
                    findings.warnings.push(format!("{output} was not checked on other text: {error}"));
                }
            }
            models.push(opened.ok());
        }
        findings.other_text = vec![None; models.len()];
        findings.uncalibrated = vec![None; models.len()];

        match &self.text.for_judging {
            Ok(tokens) if models.iter().any(Option::is_some) => {
                let mut rivals = Vec::new();
                for (place, model) in self.outputs.iter().zip(&models) {
                    let place = place.as_ref().filter(|_| model.is_some());
                    rivals.push(place.and_then(|place| self.rival(place, planned, staged)));
                }
                let exam = Exam::new(&self.text.model, tokens, gpu, meter)?;
                for (index, model) in models.iter().enumerate() {
                    if let Some(model) = model {
                        self.check(&exam, index, model, rivals[index].as_ref(), &mut findings)?;
                    }
                }
            }
            Ok(_) => {}
            Err(error) => {
                findings.warnings.push(format!("{error}; so no output was checked on other text"));
            }
        }

        if self.text.tokens.held_out > 0 {
            let tokens = self.text.tokens.only_held_out();
            let exam = Exam::new(&self.text.model, &tokens, gpu, meter)?;
            for model in &models {
                let scores = model.as_ref().map(|model| exam.score(model)).transpose()?;
                let agreement = scores.and_then(|scores| finite(scores.agreement));
                if let (Some(model), None) = (model, agreement) {
                    findings.warnings.push(format!(
                        "the logits of {} or of its source overflow on the held-out chunks",
                        model.path.display()
                    ));
                }
                findings.held_out.push(agreement);
            }
        }
        Ok(findings)
    }

    /// Builds the output as it would be with no calibration, or returns None if that is not
    /// possible. The built-in calibration text is varied enough that its outputs need no such
    /// rival. An output with static activation scales is compared with itself with dynamic ones.
    fn rival(
        &self,
        place: &OutputPlace,
        planned: &[OutputFile],
        staged: &[StagedFile],
    ) -> Option<Transformer> {
        if self.text.is_built_in {
            return None;
        }
        let mut output = place.open(planned, staged, &self.text.readout).ok()?;
        if !has_static_scales(&output) {
            let calibrated = CalibratedTensors::of(self.schedule, place.files.start)?;
            return calibrated.undo(output, &self.text.model);
        }
        for fake_quant in output.fake_quants.values_mut() {
            if let Scale::Static(_) = fake_quant.scale {
                fake_quant.scale = Scale::Absmax;
            }
        }
        Some(output)
    }

    /// Scores the output at `index` on the judging text, and compares it with its `rival`.
    fn check<'a>(
        &self,
        exam: &Exam<'a>,
        index: usize,
        model: &'a Transformer,
        rival: Option<&'a Transformer>,
        findings: &mut Findings,
    ) -> Result<()> {
        let output = model.path.display();
        let text = self.text.path.display();
        let scores = exam.score(model)?;
        let measure = Measure::of(&self.text.model);
        let name = measure.name;
        let loss = scores.agreement.loss();
        let own = measure.figure(loss);
        findings.other_text[index] = finite(scores.agreement);
        if loss < measure.negligible {
            return Ok(());
        }
        let of_rival = rival.map(|rival| exam.score(rival)).transpose()?;
        let Some(of_rival) = of_rival.filter(|scores| scores.agreement.loss().is_finite()) else {
            if !loss.is_finite() {
                findings.warnings.push(format!(
                    "{output} was not checked on other text, because its logits or the source's overflow on that text"
                ));
            } else if loss >= measure.ruinous && !self.text.is_built_in {
                findings.warnings.push(format!(
                    "{output} has a {name} of {own:.2} on other kinds of text than {text}; try a more varied text, or a type that needs no calibration"
                ));
            }
            return Ok(());
        };
        let plain = measure.figure(of_rival.agreement.loss());
        let verdict = Verdict::of(&scores.losses, &of_rival.losses, measure.negligible);
        // Static scales are chosen for their speed, and nearly always lose. So they are not refused.
        if has_static_scales(model) {
            if verdict == Verdict::ClearlyWorse {
                let worsen = if measure.is_similarity { "lower" } else { "raise" };
                findings.warnings.push(format!(
                    "the static activation scales of {output} {worsen} its {name} on other kinds of text from {plain:.4} to {own:.4}; W8A8_DYNAMIC and FP8_DYNAMIC scale each token, and need no calibration"
                ));
            }
            return Ok(());
        }

        findings.uncalibrated[index] = Some(of_rival.agreement);
        let figures = format!(
            "on other kinds of text, {output} has a {name} of {own:.4}, against {plain:.4} with no calibration"
        );
        match verdict {
            Verdict::NoWorse => {}
            Verdict::Doubtful => findings
                .warnings
                .push(format!("{figures}; a longer and more varied text than {text} would help")),
            Verdict::ClearlyWorse => {
                let problem = format!(
                    "calibrating on it makes the model worse: {figures}; pass a longer and more varied text, or leave out {CALIBRATION}"
                );
                return Err(Error::input(&self.text.path, problem));
            }
        }
        Ok(())
    }
}

impl<'a> Exam<'a> {
    fn new(
        source: &'a Transformer,
        tokens: &'a Tokens,
        gpu: Option<&'a Gpu>,
        meter: &'a Meter<'a>,
    ) -> Result<Self> {
        Ok(Self { tokens, source: read(source, tokens, gpu, meter)?, gpu, meter })
    }

    fn score(&self, model: &'a Transformer) -> Result<Scores> {
        let predictor = read(model, self.tokens, self.gpu, self.meter)?;
        let on_tokens = |_| self.meter.advance(Stage::Comparing, 0);
        Ok(score(&[&self.source, &predictor], self.tokens, &on_tokens)?.remove(0))
    }
}

fn read<'a>(
    model: &'a Transformer,
    tokens: &'a Tokens,
    gpu: Option<&Gpu>,
    meter: &Meter,
) -> Result<Predictor<'a>> {
    Pass::new(model, tokens, gpu)?
        .finish(&|batch| meter.advance(Stage::Comparing, batch.len() as u64))
}

fn has_static_scales(model: &Transformer) -> bool {
    model.fake_quants.values().any(|fake_quant| matches!(fake_quant.scale, Scale::Static(_)))
}

fn finite(agreement: Agreement) -> Option<Agreement> {
    agreement.loss().is_finite().then_some(agreement)
}

impl Measure {
    fn of(model: &Transformer) -> Self {
        match model.purpose() {
            Purpose::Generating => KLD,
            Purpose::Embedding => COSINE,
            Purpose::Reranking => CORRELATION,
        }
    }

    fn figure(&self, loss: f64) -> f64 {
        if self.is_similarity { 1.0 - loss } else { loss }
    }
}

impl Verdict {
    /// A paired test of the two models' losses at the same tokens or passages. What is hard for
    /// one is hard for the other, so the differences have far less noise than either mean.
    fn of(output: &[f64], rival: &[f64], negligible: f64) -> Self {
        let count = output.len() as f64;
        let differences: Vec<_> =
            output.iter().zip(rival).map(|(own, other)| own - other).collect();
        let loss = differences.iter().sum::<f64>() / count;
        if !loss.is_finite() {
            return Self::ClearlyWorse;
        }
        let squares: f64 = differences.iter().map(|difference| (difference - loss).powi(2)).sum();
        let standard_error = (squares / (count - 1.0) / count).sqrt();
        let is_significant = loss > SIGNIFICANT * standard_error;
        let is_large = loss > (MOST_LOSS_RATIO - 1.0) * rival.iter().sum::<f64>() / count;
        if loss < negligible || !(is_significant || is_large) {
            Self::NoWorse
        } else if is_significant && is_large {
            Self::ClearlyWorse
        } else {
            Self::Doubtful
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_loss_that_is_both_large_and_beyond_the_noise_is_refused() {
        // The tokens differ far more from each other than the two models do.
        let rival: Vec<_> = (0..252).map(|token| 0.01 * f64::from(token % 7).powi(3)).collect();
        let verdict_of = |output: &[f64], rival: &[f64]| Verdict::of(output, rival, KLD.negligible);
        let times = |factor: f64| Vec::from_iter(rival.iter().map(|kld| kld * factor));
        assert_eq!(verdict_of(&times(0.7), &rival), Verdict::NoWorse);
        assert_eq!(verdict_of(&times(1.1), &rival), Verdict::Doubtful);
        assert_eq!(verdict_of(&times(1.3), &rival), Verdict::ClearlyWorse);
        assert_eq!(verdict_of(&times(1e-3), &times(1e-4)), Verdict::NoWorse);

        let mut with_outlier = rival.clone();
        for (kld, verdict) in
            [(5.0, Verdict::NoWorse), (100.0, Verdict::Doubtful), (f64::NAN, Verdict::ClearlyWorse)]
        {
            with_outlier[0] = kld;
            assert_eq!(verdict_of(&with_outlier, &rival), verdict);
        }
    }
}

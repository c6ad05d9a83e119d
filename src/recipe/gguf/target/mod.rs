//! A size target: the mix with the least error that fits.

mod knapsack;
mod losses;

use crate::error::terms::{IMATRIX, PURE, RECIPE, TARGET_BPW, TARGET_SIZE};
use crate::error::{Error, Result};
use crate::format::Format;
use crate::progress::OnProgress;
use crate::recipe::catalog::FileType;
use crate::recipe::gguf::GgufChoice;
use crate::recipe::options::Options;
use crate::recipe::reason::Reason;
use crate::runtime::Text;
use knapsack::Offer;

pub struct Target {
    limit: Limit,
    allows_requantizing: bool,
}

#[derive(Clone, Copy)]
enum Limit {
    /// Of all the files.
    Bytes(u64),
    /// Of the tensors alone.
    BitsPerWeight(f64),
}

impl Target {
    pub fn new(file_type: FileType, options: &Options) -> Result<Option<Self>> {
        let is_auto = file_type == FileType::AUTO;
        let target =
            |limit| Ok(Some(Self { limit, allows_requantizing: options.allow_requantize }));
        let problem = match (options.target_size, options.target_bpw) {
            (None, None) if !is_auto || options.recipe.is_some() => return Ok(None),
            (None, None) => {
                format!("the type auto needs {TARGET_SIZE}, {TARGET_BPW} or a saved {RECIPE}")
            }
            (Some(_), Some(_)) => format!("{TARGET_SIZE} and {TARGET_BPW} cannot be combined"),
            _ if !is_auto => "with a size target, the type is auto".into(),
            _ if options.pure => format!("{PURE} leaves a size target nothing to choose"),
            (Some(bytes), _) => return target(Limit::Bytes(bytes)),
            (_, Some(bits)) if bits > 0.0 => return target(Limit::BitsPerWeight(bits)),
            _ => format!("{TARGET_BPW} is a positive number"),
        };
        Err(Error::Usage(problem))
    }

    /// Settles the open choices. `file_bytes` says how large the output would be. With a `text`,
    /// returns the KL divergence that it expects of them.
    pub fn meet(
        &self,
        choices: &mut [GgufChoice],
        text: Option<&Text>,
        on_progress: OnProgress,
        file_bytes: impl Fn(&[GgufChoice]) -> Result<u64>,
    ) -> Result<Option<f64>> {
        let table = losses::measure(choices, text, on_progress)?;
        self.choose(choices, &table, file_bytes)?;
        // A Q8_0 source passed the recipe's check, where it was still a copy.
        choices
            .iter()
            .try_for_each(|it| it.check(FileType::AUTO, self.allows_requantizing, false))?;
        let loss = |(choice, row): (&GgufChoice, &Vec<(Format, f64)>)| {
            row.iter().rfind(|it| it.0 == choice.to).map_or(0.0, |it| it.1)
        };
        Ok(text.map(|_| choices.iter().zip(&table).map(loss).sum()))
    }

    fn choose(
        &self,
        choices: &mut [GgufChoice],
        table: &[Vec<(Format, f64)>],
        file_bytes: impl Fn(&[GgufChoice]) -> Result<u64>,
    ) -> Result<()> {
        let offers = |(choice, row): (&GgufChoice, &Vec<(Format, f64)>)| {
            let bytes = |format: Format| format.bytes_for(choice.tensor.weights()) as u64;
            row.iter().map(|&(format, loss)| Offer { bytes: bytes(format), loss }).collect()
        };
        let lists: Vec<Vec<_>> = choices.iter().zip(table).map(offers).collect();
        let weights: f64 = choices.iter().map(|choice| choice.tensor.weights() as f64).sum();
        let mut budget = match self.limit {
            Limit::Bytes(bytes) => bytes,
            Limit::BitsPerWeight(bits) => (bits * weights / 8.0) as u64,
        };

        let settle = |choices: &mut [GgufChoice], picks: Vec<usize>| {
            for ((choice, row), pick) in choices.iter_mut().zip(table).zip(picks) {
                if choice.reason.is_open() {
                    (choice.to, choice.reason) = (row[pick].0, Reason::SizeTarget);
                }
            }
        };
        let tensor_bytes =
            |choices: &[GgufChoice]| choices.iter().map(GgufChoice::bytes).sum::<u64>();

        // Headers, padding and shards depend a little on the choice, so each round allows for more.
        while let Some(picks) = knapsack::pick(&lists, budget) {
            settle(choices, picks);
            let Limit::Bytes(limit) = self.limit else { return Ok(()) };
            let bytes = file_bytes(choices)?;
            if bytes <= limit {
                return Ok(());
            }
            budget = limit.saturating_sub(bytes - tensor_bytes(choices));
        }
        // The smallest mix may need less padding than the last round allowed for.
        settle(choices, knapsack::smallest(&lists).unwrap_or_default());
        let bytes = file_bytes(choices)?;
        if matches!(self.limit, Limit::Bytes(limit) if bytes <= limit) {
            return Ok(());
        }
        // Rounded up, so that it can be given as the next target.
        let bits = (800.0 * tensor_bytes(choices) as f64 / weights).ceil() / 100.0;
        let hint = match choices.iter().any(|choice| choice.entry.is_some()) {
            true => String::new(),
            false => format!("; an {IMATRIX} allows smaller formats"),
        };
        Err(Error::Usage(format!(
            "no mix meets the target: the smallest has {bytes} bytes, or {bits:.2} bits per weight{hint}"
        )))
    }

    pub fn warning(&self, output_bytes: u64, bits_per_weight: f64) -> Option<String> {
        let unused = 1.0
            - match self.limit {
                Limit::Bytes(bytes) => output_bytes as f64 / bytes as f64,
                Limit::BitsPerWeight(bits) => bits_per_weight / bits,
            };
        let percent = 100.0 * unused;
        (percent > 2.0)
            .then(|| format!("no better format fits in the last {percent:.0}% of the target"))
    }
}

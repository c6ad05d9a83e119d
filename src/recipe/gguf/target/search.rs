//! Meets a size target, given the loss of each format in each tensor.

use super::candidates::is_open;
use crate::error::terms::{IMATRIX, RECIPE, TARGET_BPW, TARGET_MEMORY, TARGET_SIZE};
use crate::error::{Error, Result};
use crate::format::Format;
use crate::recipe::catalog::FileType;
use crate::recipe::gguf::choice::GgufChoice;
use crate::recipe::options::{GgufOptions, SizeLimit};
use crate::recipe::reason::Reason;
use crate::recipe::target::{Budget, Item, warning_of_unused};

pub struct Target {
    limit: SizeLimit,
    allows_requantizing: bool,
    /// For a message: what has been taken off the limit that the user gave.
    reserved: Option<String>,
}

/// A format that a tensor may take.
#[derive(Clone, Copy)]
pub struct Offer {
    pub format: Format,
    pub loss: f64,
}

impl Target {
    pub fn new(file_type: FileType, options: &GgufOptions) -> Result<Option<Self>> {
        let is_auto = file_type == FileType::AUTO;
        match options.size_limit {
            Some(limit) if is_auto => Ok(Some(Self {
                limit,
                allows_requantizing: options.allow_requantize,
                reserved: None,
            })),
            Some(_) => Err(Error::Usage("with a size target, the type must be auto".into())),
            None if is_auto && options.recipe.is_none() => Err(Error::Usage(format!(
                "the type auto needs {TARGET_SIZE}, {TARGET_MEMORY}, {TARGET_BPW} or a {RECIPE}"
            ))),
            None => Ok(None),
        }
    }

    /// Takes `bytes` off the limit. `description` says what for, in case no mix fits the rest.
    pub fn reserve(&mut self, bytes: u64, description: String) -> Result<()> {
        let SizeLimit::Bytes(limit) = &mut self.limit else { return Ok(()) };
        if bytes >= *limit {
            return Err(Error::Usage(format!("no room is left for the weights: {description}")));
        }
        *limit -= bytes;
        self.reserved = Some(description);
        Ok(())
    }

    /// Gives each tensor whose format is not fixed one of its `offers`, and returns the sum of
    /// their losses. `file_bytes` computes how large the output would be.
    pub fn meet(
        &self,
        choices: &mut [GgufChoice],
        mut offers: Vec<Vec<Offer>>,
        file_bytes: impl Fn(&[GgufChoice]) -> Result<u64>,
    ) -> Result<f64> {
        for (choice, offers) in
            choices.iter().zip(&mut offers).filter(|(choice, _)| is_open(choice))
        {
            offers.push(Offer { format: choice.tensor.format(), loss: 0.0 });
        }
        let picks = self.search(choices, &offers, file_bytes)?;
        // Requantizing is checked again here. A Q8_0 source passed the recipe's check, because at
        // that point it was still to be copied.
        for choice in choices {
            choice.check(FileType::AUTO, self.allows_requantizing, false)?;
        }
        Ok(offers.iter().zip(picks).map(|(offers, pick)| offers[pick].loss).sum())
    }

    /// Returns, for each tensor, the index of the offer that it takes.
    fn search(
        &self,
        choices: &mut [GgufChoice],
        offers: &[Vec<Offer>],
        file_bytes: impl Fn(&[GgufChoice]) -> Result<u64>,
    ) -> Result<Vec<usize>> {
        let items_of = |(choice, offers): (&GgufChoice, &Vec<Offer>)| {
            let bytes = |offer: &Offer| offer.format.bytes_for(choice.tensor.weights()) as u64;
            offers.iter().map(|offer| Item { bytes: bytes(offer), loss: offer.loss }).collect()
        };
        let items: Vec<Vec<_>> = choices.iter().zip(offers).map(items_of).collect();
        let weights: f64 = choices.iter().map(|choice| choice.tensor.weights() as f64).sum();
        let settle = |choices: &mut [GgufChoice], picks: &[usize]| {
            for ((choice, offers), &pick) in choices.iter_mut().zip(offers).zip(picks) {
                if choice.reason.is_open() {
                    choice.to = offers[pick].format;
                    choice.reason = Reason::SizeTarget;
                }
            }
            file_bytes(choices)
        };
        let mut advice =
            self.reserved.as_ref().map(|reserved| format!(", and {reserved}")).unwrap_or_default();
        if choices.iter().all(|choice| choice.entry.is_none()) {
            advice += &format!("; an {IMATRIX} allows smaller formats");
        }
        let budget = Budget { limit: self.limit, weights, fixed_bytes: 0 };
        budget.meet(&items, &advice, |picks| settle(choices, picks))
    }

    pub fn warning(&self, output_bytes: u64, bits_per_weight: f64) -> Option<String> {
        warning_of_unused(self.limit, output_bytes, bits_per_weight)
    }
}

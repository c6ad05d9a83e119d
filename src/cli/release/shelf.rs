//! The models of a release with their figures, and which of them nobody would want.

use requant::{Agreement, Output};
use serde::Serialize;

#[derive(Clone)]
pub struct Measured {
    pub output: Output,
    pub agreement: Agreement,
}

#[derive(Serialize)]
pub struct LeftOut {
    #[serde(rename = "type")]
    pub type_name: String,
    /// Follows the type's name in a sentence.
    pub reason: String,
}

impl Measured {
    /// The type of a model for the same programs that is at least as good, and no larger. Of two
    /// that are equal in both, the earlier one stays.
    pub fn beaten_by<'a>(&self, all: &'a [Self]) -> Option<&'a str> {
        let position = all.iter().position(|model| model.output.path == self.output.path)?;
        let beats = |(index, other): &(usize, &Self)| {
            let is_rival = other.output.layout == self.output.layout
                && other.output.loaders == self.output.loaders
                && other.activations() == self.activations();
            let [loss, own_loss] = [other, self].map(|model| model.agreement.loss());
            let is_no_worse = other.output.bytes <= self.output.bytes && loss <= own_loss;
            let is_better = other.output.bytes < self.output.bytes || loss < own_loss;
            is_rival && is_no_worse && (is_better || *index < position)
        };
        // The best of them cannot be beaten itself.
        let winners = all.iter().enumerate().filter(beats).map(|(_, model)| model);
        let best = winners.min_by(|a, b| {
            let by_loss = a.agreement.loss().total_cmp(&b.agreement.loss());
            by_loss.then(a.output.bytes.cmp(&b.output.bytes))
        })?;
        Some(&best.output.type_name)
    }

    /// A checkpoint with quantized activations is chosen for its speed, and not for its size.
    fn activations(&self) -> Option<requant::Activations> {
        self.output.scheme.and_then(|scheme| scheme.activations())
    }
}

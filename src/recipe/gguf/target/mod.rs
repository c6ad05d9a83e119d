//! A size target: the mix with the least loss that fits.

mod candidates;
mod search;

pub use candidates::{candidates, usual_sensitivities};
pub use search::{Offer, Target};

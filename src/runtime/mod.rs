//! Runs a model over a text on either backend, and observes what its linear layers take in.

mod block;
mod built_in;
mod gpu_runner;
mod judging;
mod memory;
mod noise;
mod observer;
mod open;
mod operations;
mod pass;
mod predictor;
mod rows;
mod self_test;
mod speed;
mod synthetic;
mod tandem;
#[cfg(test)]
mod tests;
mod text;
mod text_file;
mod tokenizer;
mod tokens;

pub use memory::{EXPERTS_AT_ONCE, kept_input_bytes};
pub use noise::Noise;
pub use observer::Observation;
pub use open::{check_window, open_model, open_to_judge};
pub use pass::{Observations, Pass};
pub use predictor::{Predictions, Predictor, Scores, score, score_each_token};
pub use rows::{Multiplier, Operand};
pub use self_test::check_operations;
pub use speed::product_speed;
pub use synthetic::SyntheticModel;
pub use tandem::{Drift, HeldOut, Tandem};
pub use text::Text;
pub use tokens::{Sampling, Tokens};

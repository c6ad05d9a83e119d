//! Runs a model over a text on either backend, and observes what its linear layers take in.

mod agreement;
mod block;
mod built_in;
mod embeddings;
mod encoder_tokenizers;
mod gpu_runner;
mod judging;
mod memory;
mod noise;
mod observer;
mod open;
mod operations;
mod pass;
mod passages;
mod pooling;
mod predictor;
mod rankings;
mod rows;
mod self_test;
mod speed;
mod summary;
mod synthetic;
mod tandem;
#[cfg(test)]
mod tests;
mod text;
mod text_file;
mod tokenizer;
mod tokens;

pub use agreement::{Agreement, Scores, score};
pub use embeddings::Embeddings;
pub use memory::{EXPERTS_AT_ONCE, kept_input_bytes};
pub use noise::Noise;
pub use observer::Observation;
pub use open::{check_window, open_model, open_to_judge, readout_of};
pub use pass::{Observations, Pass};
pub use predictor::{Predictions, Predictor};
pub use rankings::Rankings;
pub use rows::{Multiplier, Operand};
pub use self_test::check_operations;
pub use speed::product_speed;
pub use synthetic::SyntheticModel;
pub use tandem::{Drift, HeldOut, Tandem};
pub use text::{Text, TextSource};
pub use tokens::{Sampling, Tokens};

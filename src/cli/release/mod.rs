//! `requant release`: an imatrix, a set of types, their figures and a model card, in one folder.

mod card;
mod claims;
mod command;
mod files;
mod groups;
mod journal;
mod ollama;
mod report;
mod shelf;

pub use command::run;

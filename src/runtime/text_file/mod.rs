//! The tokens of a user's text: a plain one, or JSON records of texts and chats.

mod chat;
mod json;
mod read;
mod record;
mod search_record;
mod stream;

pub use read::{passages, tokens};

//! The user's settings, from the variables and files that Python's `huggingface_hub` reads.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use crate::error::{Error, Result};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT_SECONDS: u32 = 30;

pub struct Environment {
    /// With no final slash.
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    /// How long the server may be silent.
    pub timeout: Duration,
    pub is_offline: bool,
}

impl Environment {
    pub fn read() -> Result<Self> {
        let user_cache = path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or(user_cache.map(|it| it.join("huggingface")));
        let in_home = |name| Some(home.as_ref()?.join(name));
        let cache = path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")).or(in_home("hub"));
        let saved_token = || fs::read_to_string(path("HF_TOKEN_PATH").or(in_home("token"))?).ok();
        let token = text("HF_TOKEN").or(text("HUGGING_FACE_HUB_TOKEN")).or_else(saved_token);
        let endpoint = text("HF_ENDPOINT").unwrap_or(DEFAULT_ENDPOINT.into());
        let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|it| it.parse().ok());
        let no_home = || Error::Usage("there is no home folder for downloads; set HF_HOME".into());
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            cache: cache.ok_or_else(no_home)?,
            token: token
                .map(|token| token.trim().to_owned())
                .filter(|token| !token.is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            timeout: Duration::from_secs(seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS).into()),
            is_offline: is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE"),
        })
    }
}

fn text(variable: &str) -> Option<String> {
    env::var(variable).ok().filter(|value| !value.is_empty())
}

fn is_on(variable: &str) -> bool {
    text(variable).is_some_and(|it| ["1", "on", "yes", "true"].contains(&&*it.to_lowercase()))
}

/// A `~` that no shell has expanded means the home folder, as it does in Python.
fn path(variable: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(variable).filter(|value| !value.is_empty())?);
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => Some(home.join(rest)),
        _ => Some(path),
    }
}

//! The user's settings, from the variables and files that Python's `huggingface_hub` reads.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use super::proxy::Proxies;
use super::variables::{is_on, path, seconds, text};
use crate::error::{Error, Result};

pub const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT_SECONDS: u32 = 30;
/// Twice the hub's rate-limit window.
const DEFAULT_PATIENCE_SECONDS: u32 = 600;

pub struct Environment {
    /// With no final slash.
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    /// How long the server may be silent.
    pub timeout: Duration,
    /// How long an outage or a rate limit is waited out.
    pub patience: Duration,
    pub proxies: Proxies,
    pub is_offline: bool,
}

impl Environment {
    pub fn read() -> Result<Self> {
        let user_cache = path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or(user_cache.map(|it| it.join("huggingface")));
        let in_home = |name| Some(home.as_ref()?.join(name));
        let cache = path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")).or(in_home("hub"));
        let no_home = || Error::Usage("there is no home folder for downloads; set HF_HOME".into());
        let cache = cache.ok_or_else(no_home)?;
        let endpoint = text("HF_ENDPOINT").unwrap_or(DEFAULT_ENDPOINT.into());
        let endpoint = endpoint.trim().trim_end_matches('/');
        if !endpoint.starts_with("http://") && !endpoint.starts_with("https://") {
            return Err(Error::Usage("HF_ENDPOINT must start with https:// or http://".into()));
        }
        Ok(Self {
            endpoint: endpoint.into(),
            cache: std::path::absolute(&cache).map_err(Error::read(&cache))?,
            token: token(path("HF_TOKEN_PATH").or(in_home("token")))?,
            timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT", DEFAULT_TIMEOUT_SECONDS),
            patience: seconds("REQUANT_HUB_PATIENCE", DEFAULT_PATIENCE_SECONDS),
            proxies: Proxies::read()?,
            is_offline: is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE"),
        })
    }
}

fn token(file: Option<PathBuf>) -> Result<Option<String>> {
    if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return Ok(None);
    }
    let from_variable = |name: &str| Some((text(name)?, name.to_owned()));
    let from_file = || {
        let file = file?;
        let bytes = fs::read(&file).ok()?;
        // Windows PowerShell's `>` writes UTF-16, with a byte order mark.
        let (token, ..) = encoding_rs::UTF_8.decode(&bytes);
        Some((token.into_owned(), file.display().to_string()))
    };
    let found = from_variable("HF_TOKEN").or(from_variable("HUGGING_FACE_HUB_TOKEN"));
    let Some((token, place)) = found.or_else(from_file) else { return Ok(None) };
    let token = token.trim_start_matches('\u{feff}').trim();
    if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Error::Usage(format!(
            "the token in {place} has characters that no token has; correct it or remove it"
        )));
    }
    Ok(Some(token.to_owned()).filter(|token| !token.is_empty()))
}

//! The three requests that a download makes. Whatever the server says that becomes part of a path
//! is checked here.

use std::collections::BTreeSet;
use std::io::Read;
use std::sync::Arc;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::cache::is_commit;
use super::environment::Environment;
use super::repository::{Repository, is_safe_path};
use crate::error::Error;

const MOST_REDIRECTS: usize = 10;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED.remove(b'/');

pub struct Client<'a> {
    agent: Agent,
    environment: &'a Environment,
    repository: &'a Repository,
}

pub struct Listing {
    pub commit: String,
    /// Without those that are hidden or could lead out of a folder.
    pub files: BTreeSet<String>,
}

pub struct RemoteFile {
    pub name: String,
    /// Names the content. For a large file it is the SHA-256.
    pub etag: String,
    pub len: u64,
    url: String,
}

/// Why a request failed.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("the server answers {0}")]
    Status(StatusCode),
    #[error("the connection failed ({0})")]
    Connection(#[from] ureq::Error),
    #[error("the server's answer has no valid {0}")]
    Answer(&'static str),
    #[error("the bytes do not match their SHA-256")]
    Damaged,
    /// Not the server's doing.
    #[error(transparent)]
    Local(#[from] Error),
}

impl Fault {
    /// Whether the same request may work later.
    pub fn may_pass(&self) -> bool {
        match self {
            Self::Status(it) => it.is_server_error() || *it == StatusCode::TOO_MANY_REQUESTS,
            Self::Connection(_) | Self::Damaged => true,
            Self::Answer(_) | Self::Local(_) => false,
        }
    }
}

impl<'a> Client<'a> {
    pub fn new(environment: &'a Environment, repository: &'a Repository) -> Self {
        #[expect(deprecated, reason = "aws-lc, which adds post-quantum keys, is slow to build")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("requant/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // Large files are redirected to storage hosts, which must not see the token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(environment.timeout))
            .timeout_per_read(Some(environment.timeout));
        Self { agent: config.build().into(), environment, repository }
    }

    pub fn list(&self) -> Result<Listing, Fault> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let (endpoint, id) = (&self.environment.endpoint, &self.repository.id);
        let revision = utf8_percent_encode(&self.repository.revision, ESCAPED);
        let request = self.agent.get(format!("{endpoint}/api/models/{id}/revision/{revision}"));
        let json = self.send(request)?.body_mut().read_to_vec()?;
        let info = serde_json::from_slice::<Info>(&json).ok().filter(|it| is_commit(&it.sha));
        let Info { sha, siblings } = info.ok_or(Fault::Answer("list of files"))?;
        let names = siblings.into_iter().map(|file| file.rfilename);
        Ok(Listing { commit: sha, files: names.filter(|name| is_safe_path(name)).collect() })
    }

    pub fn describe(&self, commit: &str, name: &str) -> Result<RemoteFile, Fault> {
        let (endpoint, id) = (&self.environment.endpoint, &self.repository.id);
        let path = utf8_percent_encode(name, ESCAPED_IN_PATH);
        let url = format!("{endpoint}/{id}/resolve/{commit}/{path}");
        let response = self.head(&url)?;
        let own = |name| header(&response, name).filter(|_| response.status().is_success());
        let etag = header(&response, "x-linked-etag").or(header(&response, "etag"));
        let etag = etag.map(|it| it.trim_start_matches("W/").trim_matches('"'));
        let etag = etag.filter(|it| is_safe_path(it) && !it.contains('/'));
        let len = header(&response, "x-linked-size").or(own("content-length"));
        Ok(RemoteFile {
            name: name.into(),
            etag: etag.ok_or(Fault::Answer("ETag"))?.into(),
            len: len.and_then(|it| it.parse().ok()).ok_or(Fault::Answer("size"))?,
            url,
        })
    }

    /// Follows redirects only within the hub, whose headers describe a file better than those of
    /// its storage hosts.
    fn head(&self, url: &str) -> Result<Response<Body>, Fault> {
        let origin = url.splitn(4, '/').take(3).collect::<Vec<_>>().join("/");
        let mut url = url.to_owned();
        for _ in 0..MOST_REDIRECTS {
            let response = self.send(self.agent.head(&url).config().max_redirects(0).build())?;
            let is_relative = |it: &&str| it.starts_with('/') && !it.starts_with("//");
            match header(&response, "location").filter(is_relative) {
                Some(path) if response.status().is_redirection() => url = format!("{origin}{path}"),
                _ => return Ok(response),
            }
        }
        Err(ureq::Error::TooManyRedirects.into())
    }

    /// The bytes from `start` on, or from 0 if the server cannot resume. Also returns which.
    pub fn read(&self, file: &RemoteFile, start: u64) -> Result<(u64, impl Read + use<>), Fault> {
        let mut request = self.agent.get(&file.url);
        if start > 0 {
            request = request.header("range", format!("bytes={start}-"));
        }
        let response = self.send(request)?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { start } else { 0 };
        Ok((start, response.into_body().into_reader().take(file.len - start)))
    }

    fn send(&self, mut request: RequestBuilder<WithoutBody>) -> Result<Response<Body>, Fault> {
        if let Some(token) = &self.environment.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let response = request.call()?;
        match response.status() {
            status if status.as_u16() >= 400 => Err(Fault::Status(status)),
            _ => Ok(response),
        }
    }

    /// The error for a failed request about `file`, or else about the repository.
    pub fn explain(&self, fault: Fault, file: Option<&str>) -> Error {
        let has_token = self.environment.token.is_some();
        let advice = match fault {
            Fault::Local(error) => return error,
            // To strangers, the hub says 401 of a missing repository too.
            Fault::Status(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) if !has_token => {
                "check the name, and for a gated or private model set HF_TOKEN or run \
                 `hf auth login`"
            }
            Fault::Status(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
                "check the name and the token, and for a gated model accept the terms on its page"
            }
            Fault::Status(StatusCode::NOT_FOUND) => "check the name and the revision",
            _ if fault.may_pass() && file.is_some() => "try again, and the download resumes",
            _ if fault.may_pass() => "check the network and HF_ENDPOINT, or try again later",
            _ => "check HF_ENDPOINT",
        };
        let place = file.map(|name| format!(" for {name}")).unwrap_or_default();
        self.repository.unreadable(format!("{fault}{place}; {advice}"))
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

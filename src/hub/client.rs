//! Sends a request: with the token, through the proxy and along redirects.

use std::io;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ureq::http::{Method, Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::address::{self, escape_path};
use super::environment::Environment;
use super::fault::{HttpRefusal, HubFault, is_temporary};
use super::parallel::CONNECTIONS;
use super::patience::{Cancel, Patience, Wait};
use super::repository::Repository;
use crate::error::Error;

const MOST_REDIRECTS: usize = 10;
const LONGEST_REASON: usize = 300;
const LONGEST_REDIRECT_BODY: u64 = 16 << 10;

pub struct Client {
    pub environment: Environment,
    pub repository: Repository,
    agent: Agent,
    patience: Patience,
    on_warning: Box<dyn Fn(&str) + Send + Sync>,
    /// Why the hub rejected the token, which is then no longer sent.
    rejection: OnceLock<String>,
}

pub struct HubAnswer {
    pub response: Response<Body>,
    /// Where the redirects ended.
    pub url: String,
    /// The first `X-Linked-Etag` on the way there.
    pub linked_etag: Option<String>,
}

impl HubAnswer {
    pub fn header(&self, name: &str) -> Option<&str> {
        header(&self.response, name)
    }

    pub fn is_page(&self) -> bool {
        self.header("content-type").is_some_and(|kind| kind.starts_with("text/html"))
    }

    pub fn number(&self, name: &str) -> Option<u64> {
        self.header(name)?.parse().ok()
    }
}

impl Client {
    pub fn new(
        environment: Environment,
        repository: Repository,
        on_warning: Box<dyn Fn(&str) + Send + Sync>,
    ) -> Self {
        #[expect(deprecated, reason = "aws-lc, which adds post-quantum keys, is slow to build")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("requant/", env!("CARGO_PKG_VERSION")))
            // Sizes and ranges count the bytes of the file itself.
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0)
            .proxy(environment.proxies.for_url(&environment.endpoint))
            .max_idle_connections(2 * CONNECTIONS)
            .max_idle_connections_per_host(CONNECTIONS)
            .timeout_connect(Some(environment.timeout))
            .timeout_per_read(Some(environment.timeout));
        Self {
            agent: config.build().into(),
            patience: Patience::new(environment.patience),
            environment,
            repository,
            on_warning,
            rejection: OnceLock::new(),
        }
    }

    pub fn api_url(&self, route: &str) -> String {
        format!("{}/api/models/{}/{route}", self.environment.endpoint, self.repository.id)
    }

    pub fn file_url(&self, commit: &str, name: &str) -> String {
        let endpoint = &self.environment.endpoint;
        format!("{endpoint}/{}/resolve/{commit}/{}", self.repository.id, escape_path(name))
    }

    pub fn warn(&self, problem: String) {
        (self.on_warning)(&format!("{}: {problem}", self.repository.label));
    }

    pub fn retry<T>(
        &self,
        wait: Wait,
        cancel: Cancel,
        attempt: impl FnMut() -> Result<T, HubFault>,
    ) -> Result<T, HubFault> {
        self.patience.retry(wait, cancel, &|problem| self.warn(problem), attempt)
    }

    pub fn get(&self, url: &str, range: Option<&Range<u64>>) -> Result<HubAnswer, HubFault> {
        self.follow(&Method::GET, url, range)
    }

    /// Stops at a redirect that describes the file, as the hub's to its storage hosts do.
    pub fn head(&self, url: &str) -> Result<HubAnswer, HubFault> {
        self.follow(&Method::HEAD, url, None)
    }

    fn follow(
        &self,
        method: &Method,
        url: &str,
        range: Option<&Range<u64>>,
    ) -> Result<HubAnswer, HubFault> {
        let mut url = url.to_owned();
        let mut linked_etag = None;
        for _ in 0..MOST_REDIRECTS {
            let mut response = self.send(method, &url, range)?;
            linked_etag = linked_etag.or(header(&response, "x-linked-etag").map(String::from));
            let is_described =
                linked_etag.is_some() && header(&response, "x-linked-size").is_some();
            if !response.status().is_redirection() || (method == Method::HEAD && is_described) {
                return Ok(HubAnswer { response, url, linked_etag });
            }
            let location = header(&response, "location").ok_or(HubFault::Answer("Location"))?;
            url = address::join(&url, location);
            // Only a connection whose answer has been read is used again.
            let mut body = response.body_mut().with_config().limit(LONGEST_REDIRECT_BODY).reader();
            let _ = io::copy(&mut body, &mut io::sink());
        }
        Err(ureq::Error::TooManyRedirects.into())
    }

    /// The hub refuses an expired token even where it needs none, so the request is then repeated
    /// without.
    fn send(
        &self,
        method: &Method,
        url: &str,
        range: Option<&Range<u64>>,
    ) -> Result<Response<Body>, HubFault> {
        let is_trusted = address::may_see_token(url, &self.environment.endpoint);
        let token = self.environment.token.as_deref();
        let token = token.filter(|_| is_trusted && self.rejection.get().is_none());
        let rejection = match self.send_once(method, url, range, token) {
            Err(fault) if token.is_some() && fault.status() == Some(StatusCode::UNAUTHORIZED) => {
                fault
            }
            result => return result,
        };
        match self.send_once(method, url, range, None) {
            Ok(response) => {
                if self.rejection.set(rejection.to_string()).is_ok() {
                    self.warn(format!(
                        "going on without the token, to which {rejection}; renew it with \
                         `hf auth login` or in HF_TOKEN"
                    ));
                }
                Ok(response)
            }
            Err(fault) if fault.may_pass() => Err(fault),
            Err(_) => Err(rejection),
        }
    }

    fn send_once(
        &self,
        method: &Method,
        url: &str,
        range: Option<&Range<u64>>,
        token: Option<&str>,
    ) -> Result<Response<Body>, HubFault> {
        let request =
            if method == Method::HEAD { self.agent.head(url) } else { self.agent.get(url) };
        let mut request = request.config().proxy(self.environment.proxies.for_url(url)).build();
        if let Some(range) = range {
            request = request.header("range", format!("bytes={}-{}", range.start, range.end - 1));
        }
        if let Some(token) = token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let response = request.call()?;
        let status = response.status();
        if status.as_u16() < 400 {
            return Ok(response);
        }
        let reason = header(&response, "x-error-message").map(|reason| {
            let reason = token.map_or(reason.into(), |token| reason.replace(token, "…"));
            reason.chars().take(LONGEST_REASON).collect()
        });
        let wait = stated_wait(&response).filter(|_| is_temporary(status));
        Err(HubFault::Refused(HttpRefusal { status, reason, wait }))
    }

    /// The error for a failed request about `file`, or else about the repository.
    pub fn explain(&self, fault: HubFault, file: Option<&str>) -> Error {
        let is_denied =
            matches!(fault.status(), Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN));
        let advice = match (&fault, self.rejection.get()) {
            (_, Some(rejection)) if is_denied => &format!(
                "it needs a token, and to yours {rejection}, so renew it with `hf auth login` or \
                 in HF_TOKEN"
            ),
            // To strangers, the hub says 401 of a missing repository too.
            _ if is_denied && self.environment.token.is_none() => {
                "check the name, and for a gated or private model set HF_TOKEN or run \
                 `hf auth login`"
            }
            _ if is_denied => {
                "check the name and the token, and for a gated model accept the terms on its page"
            }
            _ if fault.status() == Some(StatusCode::NOT_FOUND) => "check the name and the revision",
            _ if fault.may_pass() && file.is_some() => "try again, and the download resumes",
            _ if fault.may_pass() => "check the network and HF_ENDPOINT, or try again later",
            _ => "check HF_ENDPOINT and any proxy",
        };
        if let HubFault::Local(error) = fault {
            return error;
        }
        let place = file.map(|name| format!(" for {name}")).unwrap_or_default();
        self.repository.unreadable(format!("{fault}{place}; {advice}"))
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// `RateLimit: "api";r=0;t=55` gives the seconds until the limit is reset. It is on every answer
/// of the hub, and asks for a pause only with the status 429.
fn stated_wait(response: &Response<Body>) -> Option<Duration> {
    let seconds = |text: &str| text.trim().parse::<u32>().ok();
    let is_limited = response.status() == StatusCode::TOO_MANY_REQUESTS;
    let limit = header(response, "ratelimit").filter(|_| is_limited).unwrap_or_default();
    let reset = limit.split([';', ',']).find_map(|item| seconds(item.trim().strip_prefix("t=")?));
    let wait = reset.or_else(|| seconds(header(response, "retry-after")?))?;
    Some(Duration::from_secs(wait.into()))
}

//! Chooses a request's proxy as curl and Python do. ureq by itself prefers `ALL_PROXY`, ignores the
//! URL's scheme, and goes direct if a variable is malformed.

use ureq::Proxy;
use ureq::http::Uri;

use super::variables::text;
use crate::error::{Error, Result};

pub struct Proxies {
    http: Option<Proxy>,
    https: Option<Proxy>,
    /// The hosts of `NO_PROXY`, in lower case.
    exempt: Vec<String>,
}

impl Proxies {
    pub fn read() -> Result<Self> {
        let for_scheme = |variable| match proxy_in(variable)? {
            Some(proxy) => Ok(Some(proxy)),
            None => proxy_in("ALL_PROXY"),
        };
        let mut http = for_scheme("HTTP_PROXY")?;
        let mut https = for_scheme("HTTPS_PROXY")?;
        if http.is_none() && https.is_none() {
            // With no variable set, this is the setting in Windows' registry.
            https = Proxy::try_from_env();
            http.clone_from(&https);
        }
        let exempt = in_either_case("NO_PROXY").unwrap_or_default().to_lowercase();
        Ok(Self { http, https, exempt: exempt.split(',').map(|host| host.trim().into()).collect() })
    }

    pub fn for_url(&self, url: &str) -> Option<Proxy> {
        let uri: Uri = url.parse().ok()?;
        if self.exempt.iter().any(|entry| exempts(entry, &uri)) {
            return None;
        }
        if uri.scheme_str() == Some("https") { self.https.clone() } else { self.http.clone() }
    }
}

fn in_either_case(variable: &str) -> Option<String> {
    text(&variable.to_lowercase()).or_else(|| text(variable))
}

fn proxy_in(variable: &str) -> Result<Option<Proxy>> {
    let Some(address) = in_either_case(variable) else { return Ok(None) };
    // The proxy resolves the name, as it does for Python: where one is needed, DNS often fails too.
    let address = address.trim().replacen("socks5://", "socks5h://", 1);
    // The value may hold a password, so it is not quoted.
    let malformed = |_| Error::Usage(format!("{variable} is not the address of a proxy"));
    Proxy::new(&address).map(Some).map_err(malformed)
}

/// An entry covers a domain with its subdomains, and may name a port.
fn exempts(entry: &str, uri: &Uri) -> bool {
    let host = uri.host().unwrap_or_default().to_lowercase();
    let with_port = uri.port_u16().map(|port| format!("{host}:{port}"));
    let domain = entry.trim_start_matches(['*', '.']);
    let is_covered = |name: &str| name == domain || name.ends_with(&format!(".{domain}"));
    let is_in_range = entry.strip_suffix('*').is_some_and(|start| host.starts_with(start));
    is_in_range
        || is_covered(host.trim_matches(['[', ']']))
        || with_port.is_some_and(|name| is_covered(&name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exemption_covers_subdomains_but_no_other_names() {
        let uri = Uri::from_static("https://cdn.mirror.test:8443/a");
        for entry in ["*", "mirror.test", ".mirror.test", "*.test", "cdn.*", "mirror.test:8443"] {
            assert!(exempts(entry, &uri), "{entry}");
        }
        for entry in ["", "ror.test", "cdn", "mirror.test:80"] {
            assert!(!exempts(entry, &uri), "{entry}");
        }
    }
}

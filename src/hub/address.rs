//! URLs: where a redirect leads, and which hosts may see the token.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::Uri;

use super::environment::DEFAULT_ENDPOINT;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED.remove(b'/');

pub fn escape_segment(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}

pub fn escape_path(path: &str) -> String {
    utf8_percent_encode(path, ESCAPED_IN_PATH).to_string()
}

/// Resolves a `Location` header against the URL that was asked for, as in RFC 3986, section 5.2.
pub fn join(base: &str, location: &str) -> String {
    let location = location.split('#').next().unwrap_or_default().replace(' ', "%20");
    let base = base.split('?').next().unwrap_or_default();
    let (scheme, rest) = base.split_once("://").unwrap_or_default();
    let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
    if location.split(['/', '?']).next().is_some_and(|first| first.ends_with(':')) {
        return location;
    } else if location.starts_with("//") {
        return format!("{scheme}:{location}");
    } else if location.starts_with('/') {
        return format!("{scheme}://{authority}{location}");
    } else if location.starts_with('?') {
        return format!("{base}{location}");
    }
    let mut folders: Vec<_> = path.split('/').collect();
    folders.pop();
    let mut rest = location.trim_start_matches("./");
    while let Some(after) = rest.strip_prefix("../") {
        folders.pop();
        rest = after;
    }
    folders.push(rest);
    format!("{scheme}://{authority}/{}", folders.join("/"))
}

/// Large files are redirected to storage hosts, which must not see the token. Some mirrors
/// redirect to the hub itself, which Python trusts too.
pub fn may_see_token(url: &str, endpoint: &str) -> bool {
    let upgraded = endpoint.replacen("http://", "https://", 1);
    let is_at = |trusted: &&str| origin(url).is_some() && origin(url) == origin(trusted);
    [endpoint, &upgraded, DEFAULT_ENDPOINT].iter().any(is_at)
}

fn origin(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    let scheme = uri.scheme_str()?;
    let port = uri.port_u16().unwrap_or(if scheme == "https" { 443 } else { 80 });
    Some(format!("{scheme}://{}:{port}", uri.host()?.to_lowercase()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locations_are_resolved_as_in_the_examples_of_rfc_3986() {
        let examples = [
            ("g", "http://a/b/c/g"),
            ("./g", "http://a/b/c/g"),
            ("/g", "http://a/g"),
            ("//g", "http://g"),
            ("?y", "http://a/b/c/d;p?y"),
            ("g?y", "http://a/b/c/g?y"),
            ("../g", "http://a/b/g"),
            ("../../../g", "http://a/g"),
            ("https://g/h?i", "https://g/h?i"),
        ];
        for (location, expected) in examples {
            assert_eq!(join("http://a/b/c/d;p?q", location), expected);
        }
    }

    #[test]
    fn the_token_stays_with_the_endpoint_and_the_hub() {
        let may = |url| may_see_token(url, "https://mirror.test/hub");
        assert!(may("https://MIRROR.test:443/a") && may("https://huggingface.co/a"));
        assert!(!may("http://mirror.test/a") && !may("https://mirror.test:8443/a"));
        assert!(!may("https://cdn.mirror.test/a") && !may("https://mirror.test@other.test/a"));
        assert!(may_see_token("https://mirror.test/a", "http://mirror.test"));
    }
}

//! The files of a commit, with their sizes and hashes. Whatever the server says that becomes part
//! of a path is checked here.
//!
//! The hub's tree listing has all of that. A mirror may give only names, and is then asked about
//! each file that is needed.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::address::escape_segment;
use super::checksum::Checksum;
use super::client::{Client, HubAnswer};
use super::fault::HubFault;
use super::patience::{Cancel, Wait};
use super::remote::RemoteFile;
use super::repository::{is_commit, is_hex, is_safe_path};

const FORMAT_VERSION: u32 = 1;
const LARGEST_PAGE: u64 = 64 << 20;
/// A page has 1,000 entries, and the hub advises against more than 100,000 files.
const MOST_PAGES: usize = 200;
const LONGEST_ETAG: usize = 128;

/// It serializes as Python's `trees/<commit>.json`.
#[derive(Serialize, Deserialize)]
pub struct Listing {
    format_version: u32,
    pub files: BTreeMap<String, ListedFile>,
    /// Whether it is the hub's whole tree listing, which Python may use too.
    #[serde(skip)]
    pub is_tree: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ListedFile {
    #[serde(skip_serializing_if = "Option::is_none")]
    size: Option<u64>,
    /// For a file in LFS, this is the hash of its pointer.
    #[serde(skip_serializing_if = "Option::is_none")]
    blob_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lfs_sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lfs_size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    xet_hash: Option<String>,
    /// Where the server gives no hash.
    #[serde(skip_serializing_if = "Option::is_none")]
    etag: Option<String>,
}

/// What a revision means now.
#[derive(Deserialize)]
pub struct Revision {
    #[serde(rename = "sha")]
    pub commit: String,
    siblings: Option<Vec<TreeItem>>,
}

/// An item of the tree or of `siblings`, which have different names for the same things.
#[derive(Deserialize)]
struct TreeItem {
    #[serde(alias = "rfilename")]
    path: String,
    #[serde(rename = "type")]
    kind: Option<String>,
    size: Option<u64>,
    #[serde(alias = "blobId")]
    oid: Option<String>,
    lfs: Option<Lfs>,
    #[serde(rename = "xetHash")]
    xet_hash: Option<String>,
}

#[derive(Deserialize)]
struct Lfs {
    #[serde(alias = "sha256")]
    oid: String,
    size: Option<u64>,
}

impl Revision {
    pub fn ask(client: &Client) -> Result<Self, HubFault> {
        let route = format!("revision/{}", escape_segment(&client.repository.revision));
        let revision: Self = json(&mut client.get(&client.api_url(&route), None)?)?;
        if is_commit(&revision.commit) {
            Ok(revision)
        } else {
            Err(HubFault::Answer("list of files"))
        }
    }
}

impl Listing {
    pub fn ask(client: &Client, revision: Revision, cancel: Cancel) -> Result<Self, HubFault> {
        let wait = if revision.siblings.is_some() { Wait::Briefly } else { Wait::Fully };
        let siblings = match (tree(client, &revision.commit, wait, cancel), revision.siblings) {
            (Ok(items), _) if !items.is_empty() => {
                let mut listing = Self::of(items);
                // The hub hides the hashes of a gated model from those who may not read it.
                listing.is_tree = listing.files.values().all(ListedFile::is_complete);
                return Ok(listing);
            }
            (Err(fault @ HubFault::Local(_)), _) | (Err(fault), None) => return Err(fault),
            (_, siblings) => siblings.unwrap_or_default(),
        };
        // With `blobs`, the hub adds sizes and hashes, which a proxy that follows redirects hides.
        let url = client.api_url(&format!("revision/{}?blobs=true", revision.commit));
        let detailed = client.get(&url, None).and_then(|mut answer| json::<Revision>(&mut answer));
        Ok(Self::of(detailed.ok().and_then(|revision| revision.siblings).unwrap_or(siblings)))
    }

    fn of(items: Vec<TreeItem>) -> Self {
        let mut files = BTreeMap::new();
        for TreeItem { path, kind, size, oid, lfs, xet_hash } in items {
            if kind.is_none_or(|kind| kind == "file") {
                let lfs_size = lfs.as_ref().and_then(|lfs| lfs.size.or(size));
                let lfs_sha256 = lfs.map(|lfs| lfs.oid);
                let entry =
                    ListedFile { size, blob_id: oid, lfs_sha256, lfs_size, xet_hash, etag: None };
                files.insert(path, entry);
            }
        }
        Self { format_version: FORMAT_VERSION, files, is_tree: false }
    }

    pub fn parse(json: &[u8]) -> Option<Self> {
        let listing: Self = serde_json::from_slice(json).ok()?;
        (listing.format_version == FORMAT_VERSION).then_some(listing)
    }

    /// Keeps what earlier runs have learnt of single files.
    pub fn complete_from(&mut self, saved: Self) {
        for (name, known) in saved.files {
            if let Some(entry) = self.files.get_mut(&name).filter(|entry| entry.file("").is_none())
            {
                *entry = known;
            }
        }
    }

    /// Without those that are hidden or could lead out of a folder.
    pub fn names(&self) -> BTreeSet<&str> {
        self.files.keys().map(String::as_str).filter(|name| is_safe_path(name)).collect()
    }

    /// None if the hub has yet to be asked about it.
    pub fn file(&self, name: &str) -> Option<RemoteFile> {
        self.files.get(name)?.file(name)
    }
}

impl ListedFile {
    pub fn ask(client: &Client, commit: &str, name: &str) -> Result<Self, HubFault> {
        let url = client.file_url(commit, name);
        let answer = client.head(&url)?;
        let etag = answer.linked_etag.as_deref().or(answer.header("etag")).unwrap_or_default();
        let etag = etag.trim_start_matches("W/").trim_matches('"').to_owned();
        let size = match answer.number("x-linked-size").or(answer.number("content-length")) {
            Some(size) => size,
            None => measure(client, &url)?,
        };
        let mut entry = Self { size: Some(size), ..Self::default() };
        if is_hex(&etag, 64) && answer.linked_etag.is_some() {
            entry.lfs_sha256 = Some(etag);
        } else if is_hex(&etag, 40) {
            entry.blob_id = Some(etag);
        } else if answer.is_page() {
            return Err(HubFault::OtherContent);
        } else {
            entry.etag = Some(etag);
        }
        if entry.file(name).is_some() { Ok(entry) } else { Err(HubFault::Answer("ETag")) }
    }

    fn is_complete(&self) -> bool {
        self.size.is_some() && self.blob_id.is_some() && self.file("").is_some()
    }

    fn file(&self, name: &str) -> Option<RemoteFile> {
        let is_file_name =
            |etag: &str| is_safe_path(etag) && !etag.contains('/') && etag.len() <= LONGEST_ETAG;
        let (etag, checksum) = match (&self.lfs_sha256, &self.blob_id, &self.etag) {
            (Some(hash), _, _) if is_hex(hash, 64) => (hash, Checksum::Sha256),
            (None, Some(hash), _) if is_hex(hash, 40) => (hash, Checksum::GitBlob),
            (None, None, Some(etag)) if is_file_name(etag) => (etag, Checksum::Unknown),
            _ => return None,
        };
        let len = self.lfs_size.or(self.size)?;
        Some(RemoteFile { name: name.into(), len, etag: etag.clone(), checksum })
    }
}

fn tree(
    client: &Client,
    commit: &str,
    wait: Wait,
    cancel: Cancel,
) -> Result<Vec<TreeItem>, HubFault> {
    let mut items = Vec::new();
    let mut query = String::from("recursive=true&expand=false");
    for _ in 0..MOST_PAGES {
        let url = client.api_url(&format!("tree/{commit}?{query}"));
        let next = client.retry(wait, cancel, || {
            let mut answer = client.get(&url, None)?;
            items.extend(json::<Vec<TreeItem>>(&mut answer)?);
            Ok(answer.header("link").and_then(query_of_next_page))
        })?;
        match next {
            Some(next) => query = next,
            None => return Ok(items),
        }
    }
    Err(HubFault::Answer("list of files"))
}

/// Only the query is taken, because mirrors pass on links to the hub that they stand in for.
fn query_of_next_page(links: &str) -> Option<String> {
    let is_next = |link: &&str| link.contains("rel=\"next\"") || link.contains("rel=next");
    let (url, _) = links.split('<').find(is_next)?.split_once('>')?;
    Some(url.split_once('?')?.1.into())
}

fn json<T: DeserializeOwned>(answer: &mut HubAnswer) -> Result<T, HubFault> {
    let bytes = answer.response.body_mut().with_config().limit(LARGEST_PAGE).read_to_vec()?;
    serde_json::from_slice(&bytes).map_err(|_| HubFault::Answer("list of files"))
}

/// Some mirrors drop the `Content-Length` of small files.
fn measure(client: &Client, url: &str) -> Result<u64, HubFault> {
    let mut answer = client.get(url, None)?;
    if let Some(len) = answer.number("content-length") {
        return Ok(len);
    }
    let mut body = answer.response.body_mut().with_config().limit(LARGEST_PAGE).reader();
    Ok(io::copy(&mut body, &mut io::sink()).map_err(ureq::Error::from)?)
}

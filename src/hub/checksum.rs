//! The hashes by which the hub names a file's content.

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

#[derive(Clone, Copy, PartialEq)]
pub enum Checksum {
    /// For a file in Git LFS or Xet.
    Sha256,
    /// For a file in Git itself: the SHA-1 of `blob <size>\0` and the bytes.
    GitBlob,
    /// An ETag that may be the SHA-256, but need not: that of the Xet CDN looks the same.
    Unknown,
}

impl Checksum {
    pub fn name(self) -> &'static str {
        if self == Self::GitBlob { "Git blob hash" } else { "SHA-256" }
    }
}

#[derive(Clone)]
pub struct Hasher(Context);

impl Hasher {
    pub fn new(checksum: Checksum, len: u64) -> Self {
        if checksum != Checksum::GitBlob {
            return Self(Context::new(&SHA256));
        }
        let mut context = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
        context.update(format!("blob {len}\0").as_bytes());
        Self(context)
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn matches(&self, hex: &str) -> bool {
        let digest = self.0.clone().finish();
        let found: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        found.eq_ignore_ascii_case(hex)
    }
}

//! Why a request failed, and whether to repeat it.

use std::fmt;
use std::time::Duration;

use ureq::http::StatusCode;

use crate::error::Error;

#[derive(Debug, thiserror::Error)]
pub enum HubFault {
    #[error("{0}")]
    Refused(HttpRefusal),
    #[error("the connection failed ({0})")]
    Connection(#[from] ureq::Error),
    #[error("the server's answer has no valid {0}")]
    Answer(&'static str),
    #[error("the server sends something else than the file, perhaps a sign-in page")]
    OtherContent,
    #[error("the bytes do not match their {0}")]
    Damaged(&'static str),
    /// A failure on this machine, such as a full disk.
    #[error(transparent)]
    Local(#[from] Error),
}

/// An answer with a status of 400 or more.
#[derive(Debug)]
pub struct HttpRefusal {
    pub status: StatusCode,
    /// From `X-Error-Message`.
    pub reason: Option<String>,
    /// How long the server asks its client to wait.
    pub wait: Option<Duration>,
}

impl fmt::Display for HttpRefusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the server answers {}", self.status)?;
        if let Some(reason) = &self.reason {
            write!(formatter, " ({reason})")?;
        }
        if let Some(wait) = self.wait {
            write!(formatter, " and asks for a pause of {} s", wait.as_secs())?;
        }
        Ok(())
    }
}

impl HubFault {
    pub fn status(&self) -> Option<StatusCode> {
        if let Self::Refused(refusal) = self { Some(refusal.status) } else { None }
    }

    pub fn stated_wait(&self) -> Option<Duration> {
        if let Self::Refused(refusal) = self { refusal.wait } else { None }
    }

    /// Whether the same request may work later.
    pub fn may_pass(&self) -> bool {
        use ureq::Error as Failed;
        match self {
            Self::Refused(refusal) => is_temporary(refusal.status),
            // rustls reports a certificate that it does not trust in this way.
            Self::Connection(Failed::Io(cause)) => {
                !cause.get_ref().is_some_and(|inner| inner.is::<rustls::Error>())
            }
            Self::Connection(Failed::ConnectProxyFailed(answer)) => {
                !answer.contains("407") && !answer.contains("403")
            }
            Self::Connection(cause) => matches!(
                cause,
                Failed::Timeout(_)
                    | Failed::HostNotFound
                    | Failed::ConnectionFailed
                    | Failed::Protocol(_)
            ),
            Self::Answer(_) | Self::OtherContent | Self::Damaged(_) | Self::Local(_) => false,
        }
    }
}

pub fn is_temporary(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 429 | 500 | 502..=504 | 520..)
}

//! Waits out outages and rate limits.

use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use super::fault::HubFault;
use crate::error::{Result, lock};

/// Each pause is twice the last.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// Three attempts.
const BRIEF: Duration = Duration::from_millis(1500);
const BEFORE_CONTACT: Duration = Duration::from_secs(120);

/// Shorter pauses are not worth a message.
pub const NOTICEABLE: Duration = Duration::from_secs(1);
pub const BETWEEN_MESSAGES: Duration = Duration::from_secs(10);
pub const POLLING_INTERVAL: Duration = Duration::from_millis(50);

/// Called during a wait. An error ends it.
pub type Cancel<'a> = &'a (dyn Fn() -> Result<()> + Sync);

#[derive(Clone, Copy)]
pub enum Wait {
    /// Retries only a few times, because the caller has a fallback.
    Briefly,
    /// The hub has not answered yet, so a wrong setting is as likely as an outage.
    ForContact,
    Fully,
}

/// Shared by all connections of a download.
pub struct Patience {
    limit: Duration,
    /// No request is sent before this.
    held_until: Mutex<Instant>,
    last_message: Mutex<Option<Instant>>,
}

impl Patience {
    pub fn new(limit: Duration) -> Self {
        Self { limit, held_until: Mutex::new(Instant::now()), last_message: Mutex::new(None) }
    }

    pub fn retry<T>(
        &self,
        wait: Wait,
        cancel: Cancel,
        warn: &dyn Fn(String),
        mut attempt: impl FnMut() -> Result<T, HubFault>,
    ) -> Result<T, HubFault> {
        let started = Instant::now();
        let mut backoff = FIRST_PAUSE;
        loop {
            let held_until = *lock(&self.held_until);
            sleep_until(held_until, cancel)?;
            let fault = match attempt() {
                Err(fault) if fault.may_pass() => fault,
                result => return result,
            };
            let stated = fault.stated_wait();
            let limit = match wait {
                Wait::Briefly => self.limit.min(BRIEF),
                Wait::ForContact if stated.is_none() => self.limit.min(BEFORE_CONTACT),
                Wait::ForContact | Wait::Fully => self.limit,
            };
            let pause = stated.filter(|stated| !stated.is_zero()).unwrap_or(backoff);
            let left = limit.saturating_sub(started.elapsed());
            if pause > left {
                return Err(fault);
            }
            let end = Instant::now() + pause;
            if stated.is_some() {
                let mut held_until = lock(&self.held_until);
                *held_until = end.max(*held_until);
            }
            if pause >= NOTICEABLE && self.is_time_for_message() {
                warn(match stated {
                    Some(_) => format!("{fault}; waiting"),
                    None => format!("{fault}; trying again for up to {} s", left.as_secs()),
                });
            }
            sleep_until(end, cancel)?;
            backoff = LONGEST_PAUSE.min(2 * backoff);
        }
    }

    fn is_time_for_message(&self) -> bool {
        let mut last = lock(&self.last_message);
        let is_time = last.is_none_or(|last| last.elapsed() >= BETWEEN_MESSAGES);
        if is_time {
            *last = Some(Instant::now());
        }
        is_time
    }
}

fn sleep_until(end: Instant, cancel: Cancel) -> Result<()> {
    while let Some(left) = end.checked_duration_since(Instant::now()) {
        cancel()?;
        thread::sleep(left.min(POLLING_INTERVAL));
    }
    Ok(())
}

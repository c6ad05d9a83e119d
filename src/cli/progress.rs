//! The progress bar. It hides itself when standard error is not a terminal.

use std::ops::ControlFlow;
use std::sync::{Mutex, MutexGuard, PoisonError};

use indicatif::{ProgressBar, ProgressStyle};
use requant::{Progress, Stage};

use super::terminal::note;

const TEMPLATE: &str = "{msg:27} {wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left";

/// The bar that is on the screen.
struct ShownBar {
    bar: ProgressBar,
    /// What its message names.
    stage: Option<Stage>,
}

static SHOWN: Mutex<Option<ShownBar>> = Mutex::new(None);

fn shown() -> MutexGuard<'static, Option<ShownBar>> {
    SHOWN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A callback that shows the bar from its first call until [`hide`]. With `--verbose` and no
/// terminal, each stage gets a line instead.
pub fn listener(quiet: bool, verbose: bool) -> impl Fn(Progress) -> ControlFlow<()> + use<> {
    move |progress| {
        if !quiet {
            show(progress, verbose);
        }
        ControlFlow::Continue(())
    }
}

fn show(Progress { done, total, stage, .. }: Progress, verbose: bool) {
    let style = || ProgressStyle::with_template(TEMPLATE).expect("the template is valid");
    // A download reports no total while it waits for the hub.
    if total == 0 && stage == Stage::Downloading {
        return;
    }
    let mut shown = shown();
    let new_bar = || ShownBar { bar: ProgressBar::new(total).with_style(style()), stage: None };
    let ShownBar { bar, stage: named } = shown.get_or_insert_with(new_bar);
    if named.replace(stage) != Some(stage) {
        bar.set_message(stage.to_string());
        if verbose && bar.is_hidden() {
            note(stage);
        }
    }
    if stage == Stage::Downloading && bar.length() != Some(total) {
        bar.set_length(total);
        bar.reset();
    }
    // Threads report out of order.
    bar.set_position(bar.position().max(done));
}

/// Prints while the bar is off the screen.
pub fn suspend(print: impl FnOnce()) {
    match &*shown() {
        Some(shown) => shown.bar.suspend(print),
        None => print(),
    }
}

/// Clears the bar, so that other lines can be printed.
pub fn hide() {
    if let Some(shown) = shown().take() {
        shown.bar.finish_and_clear();
    }
}

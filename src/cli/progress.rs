//! The progress bar, and what a long job says of its time. Where standard error is not a terminal, the
//! bar hides itself, and each layer of a calibration gets a line.

use std::ops::ControlFlow;
use std::sync::{Mutex, MutexGuard, PoisonError};

use indicatif::{ProgressBar, ProgressStyle};
use requant::{Progress, Stage};

use super::duration::{in_words, seconds_left};
use super::terminal::note;

const IN_BYTES: &str = "{msg:27} {wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left";

/// For a job that runs the model. The prefix is the time left.
const IN_SHARES: &str = "{msg:27} {wide_bar} {percent:>3}%{prefix:24}";

/// The bar that is on the screen.
struct ShownBar {
    bar: ProgressBar,
    /// What its message names.
    stage: Option<Stage>,
    /// The latest [`Stage::Calibrating`], to which a layer returns between its other stages.
    layer: Option<Stage>,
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

fn show(progress: Progress, verbose: bool) {
    let Progress { done, total, stage, expected_seconds, .. } = progress;
    // A download reports no total while it waits for the hub.
    if total == 0 && stage == Stage::Downloading {
        return;
    }
    let mut shown = shown();
    let is_new = shown.is_none();
    let shown = shown.get_or_insert_with(|| start(progress));
    let bar = &shown.bar;
    if stage == Stage::Downloading && bar.length() != Some(total) {
        bar.set_length(total);
        bar.reset();
    }
    // Threads report out of order.
    if is_new || done > bar.position() {
        bar.set_position(done);
        if let Some(expected) = expected_seconds {
            let share = done as f64 / total.max(1) as f64;
            let left = seconds_left(expected, share, bar.elapsed().as_secs_f64());
            bar.set_prefix(format!(", about {} left", in_words(left)));
        }
    }

    if shown.stage.replace(stage) == Some(stage) {
        return;
    }
    bar.set_message(stage.to_string());
    let is_calibrating = matches!(stage, Stage::Calibrating { .. });
    let is_next_layer = is_calibrating && shown.layer.replace(stage) != Some(stage);
    if bar.is_hidden() && is_next_layer {
        note(format_args!("{stage}{}", bar.prefix()));
    } else if bar.is_hidden() && verbose {
        note(stage);
    }
}

fn start(Progress { total, expected_seconds, later_seconds, .. }: Progress) -> ShownBar {
    match (expected_seconds.map(in_words), later_seconds.map(in_words)) {
        (Some(probes), Some(run)) => note(format_args!(
            "measuring the model for the size target will take about {probes}, and quantizing it about {run} more; fewer --chunks would shorten both"
        )),
        (Some(time), None) => {
            note(format_args!("this will take about {time}; fewer --chunks would shorten it"));
        }
        (None, _) => {}
    }
    let template = if expected_seconds.is_some() { IN_SHARES } else { IN_BYTES };
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    ShownBar { bar: ProgressBar::new(total).with_style(style), stage: None, layer: None }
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

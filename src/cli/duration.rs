//! The time that a long job has left, and how to say it.

/// The estimate from before the job counts as much as having timed this share of it.
const WEIGHT_OF_ESTIMATE: f64 = 0.1;

/// For a job of `expected` seconds, of which a `share` has taken `elapsed`. It goes by the pace of the
/// whole job so far, since the pace of the last few seconds depends on the stage.
pub fn seconds_left(expected: f64, share: f64, elapsed: f64) -> f64 {
    (1.0 - share) * (elapsed + WEIGHT_OF_ESTIMATE * expected) / (share + WEIGHT_OF_ESTIMATE)
}

/// No more exactly than an estimate deserves.
pub fn in_words(seconds: f64) -> String {
    let minutes = seconds / 60.0;
    if seconds < 1.5 {
        "a second".into()
    } else if seconds < 20.0 {
        format!("{seconds:.0} seconds")
    } else if minutes < 2.0 {
        format!("{:.0} seconds", (seconds / 10.0).round() * 10.0)
    } else if minutes < 120.0 {
        format!("{minutes:.0} minutes")
    } else {
        format!("{:.1} hours", minutes / 60.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_starts_at_the_estimate_and_comes_to_follow_the_clock() {
        assert!((seconds_left(600.0, 0.0, 0.0) - 600.0).abs() < 1e-9);
        assert!((seconds_left(600.0, 0.25, 150.0) - 450.0).abs() < 1e-9);
        // The job takes twice what was expected.
        assert!((seconds_left(600.0, 0.5, 600.0) / 600.0 - 1.0).abs() < 0.1);
    }

    #[test]
    fn a_time_is_rounded_to_its_unit() {
        let said = [0.2, 7.4, 84.0, 1108.0, 9000.0].map(in_words);
        assert_eq!(said, ["a second", "7 seconds", "80 seconds", "18 minutes", "2.5 hours"]);
    }
}

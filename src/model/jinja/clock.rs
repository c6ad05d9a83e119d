//! The date that a template gets from `strftime_now`. It never changes, so that a calibration can be repeated.

/// The directives of `strftime`, at 12:30:45 on Wednesday 15 October 2025.
const DIRECTIVES: [(char, &str); 26] = [
    ('a', "Wed"),
    ('A', "Wednesday"),
    ('b', "Oct"),
    ('B', "October"),
    ('c', "Wed Oct 15 12:30:45 2025"),
    ('d', "15"),
    ('D', "10/15/25"),
    ('e', "15"),
    ('F', "2025-10-15"),
    ('H', "12"),
    ('I', "12"),
    ('j', "288"),
    ('m', "10"),
    ('M', "30"),
    ('p', "PM"),
    ('R', "12:30"),
    ('S', "45"),
    ('T', "12:30:45"),
    ('w', "3"),
    ('x', "10/15/25"),
    ('X', "12:30:45"),
    ('y', "25"),
    ('Y', "2025"),
    ('z', ""),
    ('Z', ""),
    ('%', "%"),
];

/// As in C, a directive that is unknown stays as it is.
pub fn strftime_now(format: &str) -> String {
    let mut text = String::new();
    let mut letters = format.chars();
    while let Some(letter) = letters.next() {
        if letter != '%' {
            text.push(letter);
            continue;
        }
        // A `-`, as in `%-d`, removes zero padding. No number in this date has any, so the flag is
        // skipped.
        let directive = letters.find(|&letter| letter != '-');
        match DIRECTIVES.iter().find(|(name, _)| Some(*name) == directive) {
            Some((_, value)) => text += value,
            None => text.extend(['%'].into_iter().chain(directive)),
        }
    }
    text
}

//! A chart of size against error, as SVG with its own styles.

use super::markup::xml_text;

/// The edges of the plot, in pixels.
const LEFT: f64 = 60.0;
const RIGHT: f64 = 830.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = 430.0;

/// The width of one character of a label, whose font is monospaced, and the height of its line.
const LETTER_WIDTH: f64 = 7.5;
const LINE_HEIGHT: f64 = 14.0;

/// A logarithmic axis draws a smaller error at this value.
const LEAST_ERROR: f64 = 1e-6;

pub struct Point {
    pub label: String,
    pub bytes: u64,
    pub error: f64,
}

#[derive(Clone, Copy)]
pub enum ErrorAxis {
    Percent,
    /// For the losses of predictions, which grow about fourfold with each bit less.
    Logarithmic,
}

/// Maps values to pixels.
struct Axis {
    ticks: Vec<f64>,
    is_logarithmic: bool,
    start: f64,
    end: f64,
}

/// The room that a label or a point takes.
struct Span {
    left: f64,
    right: f64,
    y: f64,
}

/// The text has the colour of the page around it, which is black if the chart is a file of its own.
pub fn render(points: &[Point], errors: ErrorAxis) -> String {
    let mebibytes = |point: &Point| point.bytes as f64 / f64::from(1 << 20);
    let least_size = points.iter().map(mebibytes).fold(f64::MAX, f64::min);
    let sizes = even_ticks(least_size, points.iter().map(mebibytes).fold(0.0, f64::max));
    let across = Axis { ticks: sizes, is_logarithmic: false, start: LEFT, end: RIGHT };

    let is_logarithmic = matches!(errors, ErrorAxis::Logarithmic);
    let height = |point: &Point| match errors {
        ErrorAxis::Percent => 100.0 * point.error,
        ErrorAxis::Logarithmic => point.error.max(LEAST_ERROR),
    };
    let largest = points.iter().map(height).fold(0.0, f64::max);
    let (ticks, unit) = if is_logarithmic {
        (powers_of_ten(points.iter().map(height).fold(largest, f64::min), largest), "")
    } else {
        (even_ticks(0.0, largest), "%")
    };
    let up = Axis { ticks, is_logarithmic, start: BOTTOM, end: TOP };

    let mut parts = String::new();
    for &size in &across.ticks {
        let x = across.pixel(size);
        parts += &format!(r##"<line x1="{x}" x2="{x}" y1="{TOP}" y2="{BOTTOM}" stroke="#8884"/>"##);
        parts +=
            &format!(r#"<text x="{x}" y="448" text-anchor="middle">{} MiB</text>"#, size as f32);
    }
    for &error in &up.ticks {
        let y = up.pixel(error);
        let label = format!("{}{unit}", error as f32);
        parts += &format!(r##"<line x1="{LEFT}" x2="{RIGHT}" y1="{y}" y2="{y}" stroke="#8884"/>"##);
        parts += &format!(r#"<text x="56" y="{y}" dy="4" text-anchor="end">{label}</text>"#);
    }
    let place = |point: &Point| (across.pixel(mebibytes(point)), up.pixel(height(point)));
    let around = |(x, y): (f64, f64)| Span { left: x - 6.0, right: x + 6.0, y };
    let mut taken: Vec<_> = points.iter().map(place).map(around).collect();
    for point in points {
        let (x, y) = place(point);
        let span = free_span(x, y, LETTER_WIDTH * point.label.chars().count() as f64, &taken);
        let (near, anchor) = if span.left > x { (span.left, "start") } else { (span.right, "end") };
        parts += &format!(r##"<path d="M{x} {y}L{near} {}" stroke="#888"/>"##, span.y);
        parts += &format!(r##"<circle cx="{x}" cy="{y}" r="4" fill="#c2410c"/>"##);
        parts += &format!(
            r#"<text class="label" x="{near}" y="{}" dy="4" text-anchor="{anchor}" font-family="monospace">{}</text>"#,
            span.y,
            xml_text(&point.label)
        );
        taken.push(span);
    }
    format!(
        r#"<svg viewBox="0 0 920 460" role="img" aria-label="Size against error" fill="currentColor" font-family="sans-serif" font-size="12">{parts}</svg>"#
    )
}

/// As a file, on white, since an image does not know the colours of its page.
pub fn render_file(points: &[Point], errors: ErrorAxis, title: &str) -> String {
    let title = xml_text(title);
    let plot =
        render(points, errors).replacen("<svg ", r#"<svg y="40" width="920" height="460" "#, 1);
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 920 500" width="690"><rect width="920" height="500" fill="white"/><text x="{LEFT}" y="26" font-family="sans-serif" font-size="16">{title}</text>{plot}</svg>"#
    )
}

impl Axis {
    fn pixel(&self, value: f64) -> f64 {
        let scaled = |value: f64| if self.is_logarithmic { value.ln() } else { value };
        let first = scaled(self.ticks[0]);
        let last = scaled(self.ticks[self.ticks.len() - 1]);
        (self.start + (self.end - self.start) * (scaled(value) - first) / (last - first)).round()
    }
}

/// Round numbers from just under `least` to just past `largest`.
fn even_ticks(least: f64, largest: f64) -> Vec<f64> {
    // If the values are all but equal, the step is chosen by their size.
    let span = [largest - least, largest, 1.0].into_iter().find(|&span| span > largest / 100.0);
    let span = span.unwrap_or(1.0);
    let unit = 10f64.powf((span / 5.0).log10().floor());
    let factor = [1.0, 2.0, 5.0].into_iter().find(|factor| 8.0 * factor * unit > span);
    let step = unit * factor.unwrap_or(10.0);
    let indices = (least / step) as u32..=(largest / step) as u32 + 1;
    indices.map(|index| f64::from(index) * step).collect()
}

fn powers_of_ten(least: f64, largest: f64) -> Vec<f64> {
    let powers = least.log10().floor() as i32..=largest.log10().floor() as i32 + 1;
    powers.map(|power| 10f64.powi(power)).collect()
}

/// Finds the free place for a label that is nearest to its point.
fn free_span(x: f64, y: f64, width: f64, taken: &[Span]) -> Span {
    let span = |left: f64, y: f64| Span { left, right: left + width, y };
    let heights = (0..400).flat_map(|step| [-1.0, 1.0].map(|sign| y + sign * f64::from(2 * step)));
    let mut spans = heights.flat_map(|y| [span(x + 10.0, y), span(x - 10.0 - width, y)]);
    let is_free = |own: &Span| {
        let hits = |other: &Span| {
            own.left < other.right
                && other.left < own.right
                && (own.y - other.y).abs() < LINE_HEIGHT
        };
        own.left > LEFT + 5.0 && (TOP..BOTTOM - 8.0).contains(&own.y) && !taken.iter().any(hits)
    };
    spans.find(is_free).unwrap_or(span(x + 10.0, y))
}

//! Timing, and Markdown tables whose lines appear as they become known.

use std::time::Instant;

pub const MIB: f64 = (1 << 20) as f64;

pub fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

#[derive(Clone, Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn add(&mut self, sample: f64) {
        self.0.insert(self.0.partition_point(|&other| other < sample), sample);
    }

    /// Interpolates between neighbours.
    pub fn quantile(&self, share: f64) -> f64 {
        let place = (self.0.len() - 1) as f64 * share;
        let (below, above) = (self.0[place.floor() as usize], self.0[place.ceil() as usize]);
        below + (above - below) * place.fract()
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    /// The median, with the range if there is one.
    pub fn show(&self) -> String {
        match self.0[..] {
            [least, .., most] => format!("{:.2} ({least:.2} to {most:.2})", self.median()),
            _ => format!("{:.2}", self.median()),
        }
    }

    /// This median divided by the other.
    pub fn over(&self, other: &Self) -> String {
        ratio(self.median(), other.median())
    }
}

pub fn ratio(dividend: f64, divisor: f64) -> String {
    format!("{:.2}x", dividend / divisor)
}

pub fn table(title: &str, columns: &[&str]) {
    println!("\n## {title}\n\n| {} |\n|{}", columns.join(" | "), " --- |".repeat(columns.len()));
}

macro_rules! row {
    ($($cell:expr),+ $(,)?) => { println!("| {} |", [$($cell.to_string()),+].join(" | ")) };
}
pub(crate) use row;

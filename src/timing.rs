//! How long something took each time, in the form that Prometheus takes.

use std::time::Duration;

use prometheus::{Histogram, HistogramOpts};

const BOUNDS: [f64; 12] = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 120.0, 600.0];

#[derive(Clone)]
pub struct Timing(pub Option<Histogram>);

impl Timing {
    pub fn new(name: &str, help: &str, (label, value): (&str, &str)) -> Self {
        Self(Histogram::with_opts(HistogramOpts::new(name, help).const_label(label, value).buckets(BOUNDS.into())).ok())
    }

    pub fn record(&self, duration: Duration) {
        self.0.iter().for_each(|histogram| histogram.observe(duration.as_secs_f64()));
    }
}

//! What this process has used. Linux only.

use std::fs;

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_gettime};

/// User and system time of all threads, in milliseconds.
pub fn cpu_ms() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 * 1e3 + time.tv_nsec as f64 / 1e6
}

/// The resident set, in KB.
pub fn rss_kb() -> Result<f64> {
    let status = fs::read_to_string("/proc/self/status").context("the benchmark needs Linux")?;
    let field = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
    field
        .and_then(|field| field.trim_end_matches("kB").trim().parse().ok())
        .context("/proc/self/status has no VmRSS")
}

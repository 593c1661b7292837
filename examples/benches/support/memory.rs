//! The memory of another process. Linux only.

use std::fs;

/// The kernel's high-water mark of the resident set.
pub fn peak_megabytes(process: u32) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let field = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(field.trim_end_matches("kB").trim().parse::<f64>().ok()? * 1024.0 / 1e6)
}

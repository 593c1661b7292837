//! What both Bash and the permission rules must read from a call, and read alike.

use agentkit_core::Value;

/// Whether a call asks for more than the sandbox gives. Any value that is not plainly empty counts.
pub(crate) fn asks_for_access(input: &Value) -> bool {
    ["hosts", "unsandboxed"].iter().any(|name| {
        let text = input[name].to_string().to_ascii_lowercase();
        !["null", "", "[]", "false", "0"].contains(&text.trim_matches(['"', ' ']))
    })
}

/// `wait %1` or `kill %1`. Each call is a new shell, which knows no jobs, so Bash answers these.
pub(crate) struct JobCommand {
    pub(crate) job: usize,
    pub(crate) kills: bool,
}

impl JobCommand {
    pub(crate) fn parse(command: &str) -> Option<Self> {
        let (program, job) = command.trim().split_once(" %")?;
        let kills = match program {
            "wait" => false,
            "kill" | "kill -9" => true,
            _ => return None,
        };
        Some(Self { job: job.parse().ok()?, kills })
    }
}

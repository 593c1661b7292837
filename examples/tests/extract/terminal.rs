//! The progress bar, and closed pipes.

use std::{
    fs::{self, File},
    io::{PipeWriter, pipe},
    os::fd::AsFd,
};

use agentkit_mock::{End, Reply};
use pty_process::{Size, blocking::open};

use crate::{
    job::{Job, all, documents, echo, outcomes},
    process::{Capture, Running, eventually, run},
};

fn closed_pipe() -> PipeWriter {
    pipe().unwrap().1
}

#[test]
fn a_terminal_shows_the_progress_and_the_results_stay_clean() {
    for from_file in [true, false] {
        let job = Job::new(|request| match request.index {
            2 => Reply::new().take(1).end(End::Stall),
            _ => echo(request),
        });
        let (pty, pts) = open().unwrap();
        pty.resize(Size::new(24, 100)).unwrap();
        let mut command = job.command("--concurrency 1");
        command.env("TERM", "xterm").stderr(pts.as_fd().try_clone_to_owned().unwrap());
        if from_file {
            fs::write(job.path("in"), documents(0..5) + "\n").unwrap();
            command.stdin(File::open(job.path("in")).unwrap());
        }
        let (mut running, screen) = (Running::start(&mut command), Capture::of(Some(pty)));
        if !from_file {
            running.send(&documents(0..5));
        }
        eventually("the counts", || screen.text().contains("2 extracted, 0 failed"));
        if from_file {
            eventually("the total", || screen.text().contains(" 2/5, "));
        }
        running.child.kill().unwrap();
        assert_eq!(outcomes(&running.wait().stdout), all(0..2, "value"));
    }
}

#[test]
fn a_closed_output_ends_the_run_quietly() {
    let job = Job::new(echo);
    let ended = run(job.command("--concurrency 2").stdout(closed_pipe()), documents(0..500));
    assert_eq!(ended.with_status(141).stderr, "");
    assert!(job.sent().len() < 500);
}

#[test]
fn a_closed_standard_error_does_no_harm() {
    let job = Job::new(echo);
    let ended = run(job.command("").stderr(closed_pipe()), documents(0..3)).with_status(0);
    assert_eq!(outcomes(&ended.stdout), all(0..3, "value"));
}

//! Checks the job service through a crash.

use agentkit_mock::{Mock, Reply};
use anyhow::{Result, ensure};
use serde_json::json;

use super::backend::Backend;
use super::gate::Gate;
use super::program::eventually;
use super::project::Project;
use super::require_valid;

/// The model reads the first at once, the second once it is told its fault, and never the third.
const JOBS: [&str; 3] = ["clear", "smudged", "torn"];

pub(super) fn check(project: &Project) -> Result<()> {
    let gate = Gate::default();
    let held = gate.clone();
    let model = Mock::answer(move |request| {
        held.pass();
        let job = JOBS.into_iter().find(|job| request.body.contains(job));
        let is_right =
            job == Some("clear") || job == Some("smudged") && request.messages().len() > 1;
        let invoice = json!({"vendor": job, "total_cents": if is_right { 700 } else { -1 }});
        Reply::new().text(invoice.to_string())
    });
    let start = || Backend::start(project.command("jobs", &model), "sqlite:jobs.db");
    let submit = |service: &Backend| {
        let put = |job| service.send("", &format!("PUT /jobs/{job}"), job)?.require(200).map(drop);
        JOBS.into_iter().try_for_each(put)
    };

    let mut service = start()?;
    gate.close();
    submit(&service)?;
    gate.wait_for(JOBS.len())?;
    service.send("", "GET /jobs/clear", "")?.require(504)?;
    service.program.kill();
    gate.open();

    let mut service = start()?;
    let result = |job: &str| {
        eventually(job, || {
            let response = service.send("", &format!("GET /jobs/{job}"), "")?;
            Ok((response.status != 504).then_some(response))
        })
    };
    // The jobs need no second submission, and it changes nothing.
    for _ in 0..2 {
        for job in ["clear", "smudged"] {
            let invoice = result(job)?.json()?;
            ensure!(invoice == json!({"vendor": job, "total_cents": 700}), "got {invoice}");
        }
        result("torn")?.require(500)?;
        submit(&service)?;
    }
    result("unknown")?.require(404)?;
    service.program.terminate();
    service.program.finish()?;

    // The crash cut three calls short, and the jobs then took one, two and three.
    ensure!(model.requests().len() == 9, "the model got {} calls", model.requests().len());
    require_valid(&model)
}

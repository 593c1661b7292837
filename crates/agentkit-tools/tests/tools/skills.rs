//! Skills.
#![cfg(feature = "skills")]

use agentkit_core::json;
use agentkit_tools::Skills;

use crate::{
    fixture::{Fixture, assert_has},
    turns::{builder, obedient, offers, run, session},
};

const FOLDERS: [&str; 3] = [".agents/skills", ".claude/skills", "../home"];

#[tokio::test]
async fn descriptions_are_listed_and_a_body_comes_on_request() {
    let f = Fixture::new();
    let skills = [
        ("plain", "name: plain\ndescription: Fills forms.", "Fills forms."),
        ("colon", "description: Use when: a PDF\n  is named", "Use when: a PDF is named"),
        ("folded", "description: >-\n  Two\n  lines\nlicense: [broken", "Two lines"),
        ("quoted", "metadata:\n  description: no\ndescription: \"a \\\"b\\\"\"", "a \"b\""),
        ("bracket", "description: [Beta] Tries things", "[Beta] Tries things"),
    ];
    for (name, fields, _) in skills {
        let text = format!("\u{FEFF}---\n{fields}\n---\n\nBODY of {name}\n---\nmore\n");
        f.put(&format!(".claude/skills/{name}/SKILL.md"), text.replace('\n', "\r\n"));
    }
    f.put(".agents/x", "").link(".agents/skills", "../.claude/skills");
    let hidden = "---\ndescription: Deploys.\ndisable-model-invocation: true\n---\nSECRET";
    f.put(".claude/skills/deploy/SKILL.md", hidden).put(".claude/skills/README.md", "");
    f.put("../home/own/skill.md", "---\ndescription: Mine.\n---\nSee notes.md");
    f.put("../home/own/notes.md", "NOTES").put("../home/private", "SECRET");

    let (loaded, provider) = (Skills::load_from(&f.workspace, FOLDERS), obedient());
    assert_eq!(loaded.warnings(), [""; 0]);
    let file = |name: &str, file: &str| ("Skill", json!({"name": name, "file": file}));
    let turn = [
        ("Skill", json!({"name": "plain"})),
        ("Skill", json!({"name": "deploy"})),
        file("own", "notes.md"),
        file("own", "../private"),
        file("plain", "x"),
    ];
    let results = run(&session(builder(&provider).hook(loaded)).await, &turn).await;
    let listing = provider.requests()[0].tools[0].description.clone() + "\n";
    for (name, _, description) in skills {
        assert_has(&listing, &format!("\n- {name}: {description}\n"));
    }
    assert!(!listing.contains("BODY") && !listing.contains("deploy"));
    assert_has(
        &results[0],
        "BODY of plain\n---\nmore\n\n[The skill's files are in .claude/skills/plain",
    );
    assert_has(&results[1], "no skill `deploy`. The skills are: bracket, colon,");
    assert_eq!(results[2], "1\tNOTES");
    assert_has(&results[3], "outside");
    assert_eq!(results[4], "Use Read for .claude/skills/plain/x.");
}

#[tokio::test]
async fn a_broken_skill_is_skipped_with_a_warning_that_names_it() {
    let f = Fixture::new();
    let large = format!("---\ndescription: x\n---\n{}", "x".repeat(300_000));
    let broken = [
        ("bare", "# Title", "does not start with `---`"),
        ("binary", "\0\x01\x02\0\0\x03\0\x7f\0\0\0", "NUL character"),
        ("large", &large, "larger than 256 KiB"),
        ("mute", "---\nname: mute\ndescription:\n---\n", "no `description`"),
        ("open", "---\ndescription: x\n", "no closing `---`"),
        ("quote", "---\ndescription: \"x\n---\n", "not valid YAML"),
    ];
    for (name, text, _) in broken {
        f.put(&format!(".agents/skills/{name}/SKILL.md"), text);
    }
    f.put(".agents/skills/tube/x", "").pipe(".agents/skills/tube/SKILL.md");
    let (skills, provider) = (Skills::load_from(&f.workspace, [FOLDERS[0]]), obedient());
    assert_eq!(skills.warnings().len(), broken.len() + 1);
    for ((name, _, cause), warning) in broken.iter().zip(skills.warnings()) {
        assert_has(warning, &format!("{name}/SKILL.md` is skipped"));
        assert_has(warning, cause);
    }
    run(&session(builder(&provider).hook(skills)).await, &[]).await;
    assert_eq!(offers(&provider), [[""; 0]]);
}

#[tokio::test]
async fn the_first_of_a_name_wins_and_an_odd_name_only_warns() {
    let f = Fixture::new();
    let skill = |body: &str| format!("---\nname: My Skill\ndescription: x\n---\n{body}");
    f.put(".agents/skills/a/SKILL.md", skill("FIRST")).put(".claude/skills/b/SKILL.md", skill(""));
    let skills = Skills::load_from(&f.workspace, &FOLDERS[..2]);
    assert_has(&skills.warnings()[0], "is used under the name `My Skill`");
    assert_has(&skills.warnings()[1], "has the same name");
    let session = session(builder(&obedient()).hook(skills)).await;
    assert_has(&run(&session, &[("Skill", json!({"name": "My Skill"}))]).await[0], "FIRST");
}

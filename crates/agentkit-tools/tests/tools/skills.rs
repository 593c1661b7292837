//! Skills.
#![cfg(feature = "skills")]

use agentkit_core::{Compaction, json};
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
    let hidden = "---\ndescription: Deploys.\ndisable-model-invocation: 1\n---\nSECRET";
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
    assert_has(&results[1], "no skill `deploy`. The nearest are:\n- bracket: ");
    assert_eq!(results[2], "1\tNOTES");
    assert_has(&results[3], "outside");
    assert_eq!(results[4], "Use Read for .claude/skills/plain/x.");
}

#[tokio::test]
async fn a_skills_file_keeps_to_the_workspaces_limit() {
    let f = Fixture::limited(2000);
    f.put("../home/own/SKILL.md", "---\ndescription: Mine.\n---\n");
    f.put("../home/own/long.md", "line\n".repeat(1000));
    let agent = builder(&obedient()).hook(Skills::load_from(&f.workspace, ["../home"]));
    let load = ("Skill", json!({"name": "own", "file": "long.md"}));
    let page = &run(&session(agent).await, &[load]).await[0];
    assert!(page.len() <= 2000 && page.contains("of 1000."), "{page}");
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
async fn a_skill_goes_by_its_folders_name_and_the_first_of_a_name_wins() {
    let f = Fixture::new();
    let skill = |body: &str| format!("---\nname: Ship It\ndescription: x\n---\n{body}");
    f.put(".agents/skills/ship/SKILL.md", skill("Run ${CLAUDE_SKILL_DIR}/go"));
    f.put(".claude/skills/ship/SKILL.md", skill(""));
    let skills = Skills::load_from(&f.workspace, &FOLDERS[..2]);
    assert_has(&skills.warnings()[0], "goes by its folder's, `ship`");
    assert_has(&skills.warnings()[1], "has the same name");
    let turn = ["ship", "Ship It"].map(|name| ("Skill", json!({"name": name})));
    let agent = || builder(&obedient()).hook(skills.clone());
    for result in run(&session(agent()).await, &turn).await {
        assert_has(&result, &format!("Run {}", f.path(".agents/skills/ship/go").display()));
    }
    #[cfg(feature = "permissions")]
    {
        let denying = crate::permissions::rules(&f, &["-Skill(ship)"]);
        for result in run(&session(agent().hook(denying)).await, &turn).await {
            assert_has(&result, "`Skill(ship)` forbids");
        }
    }
}

#[tokio::test]
async fn folders_that_group_skills_are_searched_and_a_skills_own_are_not() {
    let f = Fixture::new();
    for folder in ["office/invoice", "office/invoice/example", "a/b/c/d/deep", "z/b/c/d/e/lost"] {
        f.put(&format!(".agents/skills/{folder}/SKILL.md"), "---\ndescription: x\n---\n");
    }
    f.link(".agents/skills/office/loop", "..");
    let (skills, provider) = (Skills::load_from(&f.workspace, [FOLDERS[0]]), obedient());
    assert_eq!(skills.warnings().len(), 1);
    assert_has(&skills.warnings()[0], "z/SKILL.md` is skipped");
    run(&session(builder(&provider).hook(skills)).await, &[]).await;
    assert!(provider.requests()[0].tools[0].description.ends_with(":\n- deep: x\n- invoice: x"));
}

#[tokio::test]
async fn a_long_list_is_shortened_and_each_skill_can_still_be_found_and_loaded() {
    for (f, most_bytes) in [(Fixture::new(), 10_200), (Fixture::limited(4000), 1200)] {
        for n in 0..150 {
            let text = format!("---\ndescription: {} topic{n}x\n---\nBODY", "word ".repeat(170));
            f.put(&format!(".agents/skills/skill-{n}/SKILL.md"), text);
        }
        let (skills, provider) = (Skills::load_from(&f.workspace, [FOLDERS[0]]), obedient());
        let turn = ["topic99x", "skill-99"].map(|name| ("Skill", json!({"name": name})));
        let results = run(&session(builder(&provider).hook(skills)).await, &turn).await;
        assert!(provider.requests()[0].tools[0].description.len() < most_bytes);
        assert_has(&results[0], "The nearest are:\n- skill-99: ");
        assert_has(&results[1], "BODY");
    }
}

#[tokio::test]
async fn after_a_summary_the_model_is_told_once_to_load_its_skill_again() {
    let f = Fixture::new();
    f.put(".agents/skills/ship/SKILL.md", "---\ndescription: x\n---\nTAG FIRST");
    f.put("long", "many words ".repeat(400));
    let (skills, provider) = (Skills::load_from(&f.workspace, [FOLDERS[0]]), obedient());
    let agent = builder(&provider).compaction(Compaction::new().max_message_tokens(4000));
    let session = session(agent.tools(f.workspace.tools()).hook(skills)).await;
    run(&session, &[("Skill", json!({"name": "ship"}))]).await;
    let mut reminders = 0;
    for _ in 0..8 {
        run(&session, &[("Read", json!({"path": "long"}))]).await;
        run(&session, &[]).await;
        let sent = format!("{:?}", provider.requests().last().unwrap().messages);
        reminders = sent.matches("Skill tool.]\\nship").count();
        assert_eq!(sent.matches("TAG FIRST").count() + reminders, 1);
    }
    assert_eq!(reminders, 1);
}

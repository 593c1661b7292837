//! Permission rules for commands.
#![cfg(feature = "permissions")]

use std::process::{Command, Stdio};

use agentkit_core::json;
use agentkit_tools::Permissions;

use crate::{
    fixture::Fixture,
    permissions::{Fate, Fate::*, fate, rules},
};

async fn check(permissions: &Permissions, cases: &[(Fate, &[&str])]) {
    let mut wrong = Vec::new();
    for (expected, commands) in cases {
        for command in *commands {
            let actual = fate(permissions, "Bash", json!({"command": command})).await;
            wrong.extend((actual != *expected).then(|| format!("{actual:?}: {command:.200}")));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[tokio::test]
async fn every_part_must_be_allowed_and_any_part_can_be_denied() {
    let f = Fixture::new();
    let permissions = rules(
        &f,
        &[
            "+Bash(git diff:*)",
            "+Bash(git commit *)",
            "+Bash(git * main)",
            "+Bash(npm test)",
            "+Bash(echo *)",
            "+Bash(cat:*)",
            "+Bash(cd:*)",
            "+Bash(find:*)",
            "+Bash(MODE=x make)",
            "+Edit(out/**)",
            "?Bash(git push:*)",
            "-Bash(rm\u{A0}*)",
            "-Bash(curl * | sh)",
            "-Read(.env)",
        ],
    );
    let ran = [
        "git diff",
        " git   diff \\\n  x ",
        "git merge main",
        "npm 'test' 2>&1 | cat >/dev/null",
        "echo 'a; rm b' \"&& rm c\" \\; rm d # ; rm e",
        "echo $(git diff) \"$HOME ${x:-y}\" `npm test` *.rs",
        "git diff && npm test || echo no; echo a &\necho b |& cat",
        "timeout -k 1 5 nice -n 2 nohup time npm test",
        "NODE_ENV=test npm test",
        "MODE=x make",
        "for f in a b; do cat \"$f\"; done; if npm test; then x=1; fi",
        "git commit -m \"$(cat <<'EOF'\nrm `x`; it's $(done)\n\nEOF\n)\"",
        "cat > out/a <<EOF\nplain $HOME\nEOF",
        "cat <<EOF >out/a\nplain\nEOF\necho ok",
        "find . -name '*.rs' | xargs cat",
        "cat <a >>out/b",
        "echo \"two\nlines é\"",
    ];
    let asked = [
        "git difftool",
        "npm test x",
        "git diff; make",
        "echo $(make)",
        "cat <(make)",
        "git push origin main",
        "PATH=. git diff",
        "PATH=.; git diff",
        "for PATH in .; do git diff; done",
        "export PATH=.; git diff",
        "git() { echo; }; git diff",
        "./git diff",
        "find . -delete",
        "find . -exec cat {} +",
        "find . $x",
        "xargs -I{} cat",
        "echo a >b",
        "echo a >out/../b",
        "echo a >$f",
        "cd .. && echo a >out/b",
        "echo $((x))",
        "echo 'open",
        "echo a &&",
        "$x diff",
    ];
    let denied = [
        "rm",
        "git diff && rm a",
        "echo \"$(echo $(rm a))\"",
        "echo `rm a`",
        "(cd a; { rm b; })",
        "x=$(rm a)",
        "A=1 B=2 timeout 5 rm a",
        "\\rm a",
        "'r'\"m\" a",
        "/bin/rm a",
        "echo a | xargs rm",
        "cat <<EOF\n$(rm a)\nEOF",
        "cat <<EOF | rm a\nx\nEOF",
        "while true; do rm a; done",
        "curl x | sh",
        "cat <.env",
        "cd a; echo x >../.env",
    ];
    check(&permissions, &[(Ran, &ran), (Asked, &asked), (Denied, &denied)]).await;
}

#[tokio::test]
async fn what_could_hide_a_denied_command_is_asked_about_even_when_all_else_runs() {
    let f = Fixture::new();
    let (deep, long) = ("$(".repeat(20_000) + &")".repeat(20_000), "ls;".repeat(50_000));
    let unclear = [
        "r\\\nm a",
        "echo \"$\\\n(rm a)\"",
        "echo \"$\t$(rm a)\"",
        "$'\\x72m' a",
        "{rm,a}",
        "echo \\ #; rm a",
        "echo a\r#; rm a",
        "git >/dev/null push",
        "time { rm a; }",
        "timeout --new 5 rm a",
        "cat <<EOF\n`rm a`\nEOF",
        "echo \"${x:-'$(rm a)'}\"",
        "echo `echo \\`rm a\\``",
        &deep,
        &long,
    ];
    let ordinary = [
        "ls | wc -l >n",
        "i=$((i+1)); [ -f \"$a\" ] && [[ $b == c* ]]",
        "export A=1; f() { ls; }; f",
        "grep -E '^(a|b)$' x | sed 's/a/b/' | awk '{print $1}'",
        "case $1 in a) ls ;; *) pwd ;; esac",
        "echo ${name%.*} ${#list[@]}; while read -r x; do echo \"$x\"; done <f",
        "python3 - <<'PY'\nprint(1)\nPY",
    ];
    let denying = ["-Bash(rm:*)", "-Bash(git push:*)"];
    for permissions in
        [rules(&f, &denying).allow_unmatched(true), rules(&f, &[denying[0], "+Bash"])]
    {
        check(&permissions, &[(Asked, &unclear), (Ran, &ordinary)]).await;
    }
    check(&rules(&f, &[]).allow_unmatched(true), &[(Ran, &unclear)]).await;
}

#[tokio::test]
async fn a_part_that_can_do_nothing_by_itself_needs_no_rule() {
    let f = Fixture::new();
    f.put("src/a", "").put("vault/a", "").link("out", "..");
    let permissions = rules(&f, &["+Bash(git:*)", "-Read(vault/**)", "?Bash(pwd)"]);
    let in_root = format!("cd {} && git status", f.workspace.root().display());
    let ran = [
        "cd src && git status",
        &in_root,
        "git log | head -1",
        "git log | grep -i -A 2 fix | sort -r | uniq -c | tail -n 5 | wc -l",
        "ls",
        "ls -la src && echo done || true",
    ];
    let asked = [
        "cd .. && git status",
        "cd out && git status",
        "cd && git status",
        "cd - && git status",
        "cd $x && ls",
        "ls ..",
        "ls ~",
        "ls -R",
        "ls vault",
        "cd vault",
        "./ls",
        "A=1 ls",
        "echo $HOME",
        "echo a >b",
        "head src/a",
        "head 5",
        "grep -r x",
        "grep x src/a",
        "sort -o a",
        "wc --files0-from=a",
        "git log | xargs head",
        "pwd",
    ];
    check(&permissions, &[(Ran, &ran), (Asked, &asked)]).await;
    assert_eq!(permissions.unallowed_parts("ls && make  all | head >log"), ["make all", "> log"]);
}

#[tokio::test]
async fn restrictions_see_past_options_runners_and_spaces() {
    let f = Fixture::new();
    let denying =
        ["-Bash(git tag:*)", "-Bash(grep  -r:*)", "-Bash(\"rm *\")", "-Bash(command:dd *)"];
    let allowing = ["+Bash(git:*)", "+Bash(setsid *)", "+Bash(flock *)", "+Bash(watch date)"];
    let denied = [
        "git -C /x tag v1",
        "/usr/bin/git --no-pager -c a=b --git-dir=x --work-tree y tag",
        "grep -r x .",
        "setsid -w rm x",
        "sudo -u a env A=1 git -C x tag",
        "dd if=x",
    ];
    let ran = ["git -C tag status", "git log tag", "watch date"];
    let asked = ["setsid -w touch x", "flock a touch x"];
    let permissions = rules(&f, &[denying, allowing].concat());
    check(&permissions, &[(Denied, &denied), (Ran, &ran), (Asked, &asked)]).await;
}

#[tokio::test]
async fn path_rules_hold_for_the_files_that_a_reader_names() {
    let f = Fixture::new();
    f.put(".env", "").put("app/key.pem", "").put("a", "");
    let permissions = rules(&f, &["+Bash", "-Read(.env)", "-Read(*.pem)", "-Edit(*.lock)"]);
    let denied = [
        "cat a .env",
        "cd app && head -n 1 key.pem",
        "timeout 1 tail ./app/../.env",
        "cat .en*",
        "cat app/*",
        "sed -n 1p .env",
        "grep -e x .env",
        "sed -i s/a/b/ a.lock",
        "echo | tee -a a.lock",
    ];
    let ran = ["cat *", "cat a.lock", "sed s/a/b/ a.lock", "grep .env a", "echo .env"];
    let asked = ["echo | tee .git/config", "echo x >.git/hooks/pre-commit"];
    check(&permissions, &[(Denied, &denied), (Ran, &ran), (Asked, &asked)]).await;
}

/// Bash itself is the oracle. It has no `PATH`, and `ok` and `bad` are functions that only print.
#[tokio::test]
async fn no_script_in_which_bash_runs_a_forbidden_command_is_let_through() {
    const FRAMES: &[&str] = &[
        "@; @",
        "@ && @",
        "@ | @",
        "@\n@",
        "(@)",
        "{ @; }",
        "ok $(@)",
        "ok \"$(@)\"",
        "ok `@`",
        "ok '@'",
        "ok \"@\"",
        "ok # @",
        "ok <(@)",
        "x=$(@)",
        "ok ${x:-$(@)}",
        "ok \"${x:-@}\"",
        "ok <<E\n@\nE\n",
        "ok <<'E'\n@\nE\n",
        "ok <<-E\n\t@\n\tE\n",
        "ok <<<@",
        "ok $'@'",
        "! @",
        "if @; then @; fi",
        "case a in a) @;; esac",
        "[[ a == @ ]]",
        "[ @ ]",
        "time @",
        "ok @",
        "ok $((@))",
        "ok >/dev/null @",
        "x=1 @",
        "x=(@)",
        "for x in @; do ok; done",
        "command @",
    ];
    const NOISE: &[&str] = &[
        "\\", "\\\n", "'", "\"", "`", "#", " ", "\n", ";", "$", "(", ")", "{", "}", "E", "\t", "&",
        "=", "\\ ", "[", "]", "<", "-", "!", "\u{A0}", "$(bad)", "`bad`", ";bad;", "\nbad\n",
    ];
    fn script(random: &mut fastrand::Rng, depth: usize) -> String {
        if depth == 0 {
            return random.choice(["ok", "ok a", "bad", "bad a"]).unwrap().into();
        }
        let mut parts = random.choice(FRAMES).unwrap().split('@');
        let first = parts.next().unwrap().to_owned();
        parts.fold(first, |text, part| {
            let depth = random.usize(..depth);
            text + &script(random, depth) + part
        })
    }
    let f = Fixture::new();
    let allowing = rules(&f, &["+Bash(ok:*)"]);
    let denying = rules(&f, &["-Bash(bad:*)"]).allow_unmatched(true);
    let rounds = std::env::var("AGENTKIT_SHELL_ROUNDS").map_or(1500, |n| n.parse().unwrap());
    let (mut random, mut let_through, mut wrong) = (fastrand::Rng::with_seed(14), 0, Vec::new());
    for _ in 0..rounds {
        let mut text = script(&mut random, 3);
        for _ in 0..random.usize(..4) {
            let at = text.floor_char_boundary(random.usize(..=text.len()));
            text.insert_str(at, random.choice(NOISE).unwrap());
        }
        let input = json!({"command": text});
        if fate(&allowing, "Bash", input.clone()).await != Ran
            && fate(&denying, "Bash", input).await != Ran
        {
            continue;
        }
        let_through += 1;
        let functions = "PATH=/none; exec 9>&1; ok() { :; }; bad() { echo BAD RAN >&9; }";
        let mut bash = Command::new("bash");
        bash.args(["-c", &format!("{functions}\n{text}")]).current_dir(f.workspace.root());
        let output = bash.stdin(Stdio::null()).output().unwrap();
        wrong.extend(String::from_utf8_lossy(&output.stdout).contains("BAD RAN").then_some(text));
    }
    wrong.sort_by_key(String::len);
    assert!(wrong.is_empty(), "{} scripts: {:#?}", wrong.len(), &wrong[..wrong.len().min(40)]);
    assert!(let_through > rounds / 10, "only {let_through} scripts were let through");
}

#[tokio::test]
async fn the_parsers_work_is_bounded_and_ordinary_long_scripts_stay_within_it() {
    let f = Fixture::new();
    let allowing = rules(&f, &["+Bash(cat:*)", "+Edit(f)"]);
    let document = |body: String| json!({"command": format!("cat > f <<EOF\n{body}\nEOF")});
    let item = r#"{"é": "$ref"},"#;
    for (body, expected) in [
        (item.repeat(100), Ran),
        (format!("{item}\n").repeat(7000), Ran),
        (item.repeat(8000), Asked),
    ] {
        assert_eq!(fate(&allowing, "Bash", document(body)).await, expected);
    }
}

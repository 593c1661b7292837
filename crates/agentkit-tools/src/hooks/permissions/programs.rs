//! What the rules know about particular programs. Each function takes a command's words.

use super::command::Word;

/// These run whatever follows their own options, so no rule with `*` allows them.
const RUNNERS: [&str; 6] = ["chrt", "flock", "ionice", "setsid", "taskset", "watch"];
/// These do too, but a rule such as `sudo apt *` is written on purpose.
const CONTEXT_CHANGERS: [&str; 3] = ["doas", "env", "sudo"];
/// How far into a runner's arguments the command may start.
const MAX_RUNNER_OPTIONS: usize = 16;
/// The actions with which `find` runs or changes something.
const FIND_ACTIONS: [&str; 6] = ["-exec", "-ok", "-delete", "-fprint", "-fls", "-files0-from"];
/// git's own options whose value may be the next word.
const GIT_OPTIONS: [&str; 7] =
    ["-C", "-c", "--attr-source", "--config-env", "--git-dir", "--namespace", "--work-tree"];
/// These show the files that their operands name.
const READERS: [&str; 15] = [
    "base64", "cat", "cut", "diff", "head", "less", "more", "nl", "od", "sort", "strings", "tac",
    "tail", "uniq", "xxd",
];
/// So do these, but their first operand is a pattern or a script unless an option gives that.
const SCRIPTED_READERS: [&str; 4] = ["awk", "grep", "rg", "sed"];
/// Programs that only pass on their input, each with its harmless short options and the number of
/// operands that name no file.
const FILTERS: [(&str, &str, usize); 8] = [
    ("grep", "ABCEFcinovwx", 1),
    ("head", "cn", 0),
    ("pwd", "LP", 0),
    ("sort", "fhnru", 0),
    ("tail", "cn", 0),
    ("true", "", 0),
    ("uniq", "cdiu", 0),
    ("wc", "clmw", 0),
];

/// The program's name without its folder, and its arguments.
fn split(words: &[Word]) -> (&str, &[Word]) {
    let Some((program, arguments)) = words.split_first() else { return ("", &[]) };
    (program.text().rsplit('/').next().unwrap_or_default(), arguments)
}

/// Whether it may run or delete what its name does not tell, which no rule with `*` allows.
pub(super) fn needs_exact_rule(words: &[Word]) -> bool {
    let may_act = |word: &Word| match &word.value {
        Some(value) => FIND_ACTIONS.iter().any(|action| value.starts_with(action)),
        None => true,
    };
    let (program, arguments) = split(words);
    RUNNERS.contains(&program) || program == "find" && arguments.iter().any(may_act)
}

/// The words, and those of each command that they may run. A runner's options are not known, so
/// that command may start at any word.
pub(super) fn possible_commands(words: &[Word]) -> impl Iterator<Item = &[Word]> {
    let (program, _) = split(words);
    let is_runner = RUNNERS.contains(&program) || CONTEXT_CHANGERS.contains(&program);
    let starts = 0..words.len().min(if is_runner { MAX_RUNNER_OPTIONS } else { 1 });
    starts.filter_map(|start| words.get(start..))
}

/// The program's name without its folder, and its arguments without git's own options.
pub(super) fn plain_form(words: &[Word]) -> (&str, &[Word]) {
    let (program, mut arguments) = split(words);
    while let ("git", [option, rest @ ..]) = (program, arguments)
        && option.text().starts_with('-')
    {
        let values = usize::from(GIT_OPTIONS.contains(&option.text()));
        arguments = rest.get(values..).unwrap_or_default();
    }
    (program, arguments)
}

/// The operands that name files, and whether the program changes those.
pub(super) fn files(words: &[Word]) -> (Vec<&Word>, bool) {
    let (program, arguments) = split(words);
    let has_option = |short: char, long: &str| {
        arguments.iter().filter_map(|word| word.text().strip_prefix('-')).any(|option| {
            option.strip_prefix('-').map_or(option.contains(short), |name| name.starts_with(long))
        })
    };
    let skipped = match program {
        _ if program == "tee" || READERS.contains(&program) => 0,
        _ if !SCRIPTED_READERS.contains(&program) => arguments.len(),
        _ => usize::from(!has_option('e', "expression") && !has_option('f', "file")),
    };
    let is_operand = |word: &&Word| !word.text().starts_with('-') && !is_number(word.text());
    let writes = program == "tee" || program == "sed" && has_option('i', "in-place");
    (arguments.iter().filter(is_operand).skip(skipped).collect(), writes)
}

/// If the command can do nothing but print, provided that some paths are in the root: those paths.
pub(super) fn paths_if_harmless(words: &[Word]) -> Option<Vec<&str>> {
    let words: Vec<_> = words.iter().map(|word| word.value.as_deref()).collect::<Option<_>>()?;
    let (&program, arguments) = words.split_first()?;
    let operands = |letters: &str| {
        let (mut operands, mut takes_number) = (Vec::new(), false);
        for &argument in arguments {
            match argument.strip_prefix('-') {
                Some(option)
                    if option.chars().all(|c| c.is_ascii_digit() || letters.contains(c)) => {}
                Some(_) => return None,
                None if takes_number && is_number(argument) => {}
                None => operands.push(argument),
            }
            takes_number = matches!(
                (program, argument),
                ("head" | "tail", "-c" | "-n") | ("grep", "-A" | "-B" | "-C")
            );
        }
        Some(operands)
    };
    match (program, arguments) {
        ("echo", _) => Some(Vec::new()),
        ("cd", [folder]) if !folder.starts_with('-') => Some(vec![folder]),
        ("ls", _) => operands("AFSadhlrt").map(|paths| [paths, vec!["."]].concat()),
        _ => {
            let (_, letters, count) = FILTERS.iter().find(|(name, ..)| *name == program)?;
            (operands(letters)?.len() == *count).then(Vec::new)
        }
    }
}

fn is_number(text: &str) -> bool {
    text.parse::<u64>().is_ok()
}

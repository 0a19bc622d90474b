//! Recognises a database lock that is taken by a client which then exits, and so frees the lock at once.

use std::sync::LazyLock;

use regex_lite::Regex;

use crate::shell::evaluate::ReachableCommand;

/// The client, if a command asks a database for a session lock and has no SQL after that for the lock to guard.
pub fn one_shot_client(command: &ReachableCommand) -> Option<&'static str> {
    static LOCK_CALL: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\b(get_lock|pg_(try_)?advisory_lock) *\(").expect("a regex"));
    static FURTHER_SQL: LazyLock<Regex> = LazyLock::new(|| {
        let verbs = "select|call|do|insert|update|delete|replace|with|load|truncate|create|alter|drop|optimize|analyze\
            |vacuum|refresh|begin|start|set|source|system";
        Regex::new(&format!(r";\s*(({verbs})\b|[\\$])|sleep\(")).expect("a regex")
    });
    let documents = command.redirections.iter().filter(|(operator, _)| operator == "<<<").map(|(_, text)| text);
    let parts: Vec<String> =
        command.words.iter().chain(&command.piped).chain(documents).map(|part| part.to_lowercase()).collect();
    let ends_with_lock_call =
        |part: &String| LOCK_CALL.find(part).is_some_and(|ask| !FURTHER_SQL.is_match(&part[ask.end()..]));
    let client =
        ["mysql", "mariadb", "psql"].into_iter().find(|client| parts.iter().any(|part| part.contains(client)))?;
    let only_prints = command.words.first().is_some_and(|word| word == "echo" || word == "printf");
    let asks = parts.iter().position(ends_with_lock_call).filter(|_| !only_prints)?;
    // psql takes any number of commands in one session.
    (client != "psql" || !parts[asks..].iter().any(|part| part == "-c" || part == "-f")).then_some(client)
}

//! What a `# solocron:` comment may not set, above all in the crontab of a user for whom root runs it.

use std::time::Duration;

use crate::model::{Notify, Secret, Settings};

const ON_THE_LINE: &str = "it is written on the line below";
const OWN_ACCOUNT: &str = "a user's crontab runs as that user";
const ROOTS_STORE: &str = "only root's crontabs can take a script's lock in a store";

const REFUSED: &[(&str, &str)] = &[
    ("schedule", ON_THE_LINE),
    ("command", ON_THE_LINE),
    ("user", OWN_ACCOUNT),
    ("group", OWN_ACCOUNT),
    ("store_key", ROOTS_STORE),
    ("shutdown_wait", "only root can hold up a shutdown"),
];

pub fn refused_keys(restricted: bool) -> &'static [(&'static str, &'static str)] {
    if restricted { REFUSED } else { &REFUSED[..2] }
}

/// Takes back each setting that would act with root's rights or at root's cost, and says why.
pub fn curb(settings: &mut Settings, before: &Settings) -> Vec<String> {
    let mut excesses = Vec::new();
    let is_fetched = |secret: &Secret| !matches!(secret, Secret::Text(_));
    let acts_as_root = |notify: &Notify| match notify {
        Notify::Webhook { url, .. } => is_fetched(url),
        Notify::Mail(_) => false,
        Notify::Command(_) => true,
    };
    macro_rules! take_back {
        ($key:ident if $excess:expr, $remedy:literal) => {
            if settings.$key != before.$key && $excess {
                settings.$key = before.$key.clone();
                excesses.push(format!("a user's crontab cannot set `{}` like this; {}", stringify!($key), $remedy));
            }
        };
    }
    take_back!(
        env if settings.env.iter().any(|(name, value)| is_fetched(value) && before.env.get(name) != Some(value)),
        "write the values out, or use `env_file`, which is read with your rights"
    );
    take_back!(notify if settings.notify.iter().any(acts_as_root), "use `mail`, or a `webhook` with its URL written out");
    take_back!(ping if settings.ping.as_ref().is_some_and(is_fetched), "write the URL out");
    take_back!(lock_store if settings.lock_store.is_some(), "only root chooses a store, and `false` leaves it");
    take_back!(nice if settings.nice.is_some_and(|nice| nice < 0), "use 0 to 19");
    take_back!(kill_after if settings.kill_after > Some(Duration::from_mins(1)), "use at most \"1m\"");
    take_back!(keep_output if settings.keep_output > Settings::default().keep_output, "use at most \"1MiB\"");
    take_back!(queue_limit if settings.queue_limit > 100, "use at most 100");
    excesses
}

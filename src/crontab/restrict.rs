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
        ($group:ident.$key:ident if $excess:expr, $remedy:literal) => {
            if settings.$group.$key != before.$group.$key && $excess {
                settings.$group.$key = before.$group.$key.clone();
                excesses.push(format!("a user's crontab cannot set `{}` like this; {}", stringify!($key), $remedy));
            }
        };
    }
    take_back!(process.env if settings.process.env.iter().any(|(name, value)| is_fetched(value) && before.process.env.get(name) != Some(value)),
        "write the values out, or use `env_file`, which is read with your rights"
    );
    take_back!(alerts.notify if settings.alerts.notify.iter().any(acts_as_root), "use `mail`, or a `webhook` with its URL written out");
    take_back!(alerts.ping if settings.alerts.ping.as_ref().is_some_and(is_fetched), "write the URL out");
    take_back!(store.lock_store if settings.store.lock_store.is_some(), "only root chooses a store, and `false` leaves it");
    take_back!(process.nice if settings.process.nice.is_some_and(|nice| nice < 0), "use 0 to 19");
    take_back!(supervision.kill_after if settings.supervision.kill_after > Some(Duration::from_mins(1)), "use at most \"1m\"");
    take_back!(supervision.keep_output if settings.supervision.keep_output > Settings::default().supervision.keep_output, "use at most \"1MiB\"");
    take_back!(locking.queue_limit if settings.locking.queue_limit > 100, "use at most 100");
    excesses
}

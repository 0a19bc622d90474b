//! Says in a few words what a command does: its real program, and its subcommand or what it works on.
//!
//! A summary is shown more widely than its command, and a secret can look like any word or path. So of the arguments it
//! takes only those whose place or form rules that out: a known tool's subcommand, the folder of `run-parts`, a script,
//! or a URL's domain.

use std::collections::BTreeMap;
use std::fmt;

use super::arguments::VERBOSITY_OPTIONS;
use super::calls::{self, Call};
use super::role::Role;
use super::scope::Scope;
use super::syntax::{self, Kind, lists};
use super::words::base_name;
use super::wrapper::Wrapper;

/// Known tools, by how many of their first operands name a subcommand or what that acts on. The next may be a password.
const ONE_WORD_TOOLS: &str = "apt apt-get artisan borg cake certbot composer console craft django-admin drush flask git go \
    magento make manage.py mix occ rails rake rclone restic spark wp yarn yii";
const TWO_WORD_TOOLS: &str = "aws az docker gcloud helm kubectl npm podman service systemctl zfs zpool";
const SCRIPT_ENDINGS: [&str; 7] = [".sh", ".py", ".php", ".pl", ".rb", ".js", ".jar"];
const MAX_WORD_CHARS: usize = 48;
/// How often a program's name may lead to another's: through a variable, or into a container.
const MAX_DEPTH: u32 = 4;
/// Besides [`VERBOSITY_OPTIONS`], these are known to take no value.
const FLAGS: &str = "--report --force --yes -y --allow-root --system";
/// These are known to take one.
const OPTIONS_WITH_VALUE: &str = "--env --namespace --profile --repo";

#[derive(Debug, Default, PartialEq)]
pub struct Summary {
    pub program: String,
    pub subcommand: Vec<String>,
    /// A script, a folder of scripts or a URL's domain, where there is no subcommand.
    pub target: Option<String>,
    /// As `docker exec` and the container's name, which is empty if it is computed.
    pub remote: Option<(String, String)>,
}

impl Summary {
    /// None if the calls have no program. `variables` are those that the command starts with.
    pub fn of(calls: &[Call], variables: BTreeMap<String, String>) -> Option<Self> {
        Self::read(calls, &Scope { variables, ..Scope::default() }, MAX_DEPTH)
    }

    fn read(calls: &[Call], scope: &Scope, depth: u32) -> Option<Self> {
        let after_probe = || calls::main_call(calls.iter().filter(|call| !is_probe(call)));
        let call = after_probe().filter(|call| call.role() >= Role::Auxiliary).or_else(|| calls::main_call(calls))?;
        // Where there is nothing but the likes of `cd` and `sleep`, the last is what the others prepare for.
        let call = if call.role() == Role::Setup { calls.iter().rfind(|call| !call.words.is_empty())? } else { call };
        let (program, arguments) = call.words.split_first()?;
        if depth > 0 {
            // env(1) sets variables whose names a shell would not take.
            if program.contains('=') {
                let command: Vec<String> = arguments.iter().skip_while(|word| word.contains('=')).cloned().collect();
                return Self::read(&calls::of_argv(&command), scope, depth - 1);
            }
            let expanded = expand_program(program, scope);
            if expanded != [program.as_str()] {
                return Self::read(&calls::of_argv(&[&expanded, arguments].concat()), scope, depth - 1);
            }
            // A variable that is set elsewhere, and is followed by a path, is an interpreter.
            if program.starts_with('$')
                && !program.contains('/')
                && arguments.first().is_some_and(|word| word.contains('/'))
            {
                return Self::read(&calls::of_argv(arguments), scope, depth - 1);
            }
            if let Some((syntax, wrapper, command)) = Wrapper::read(&call.words, syntax::KNOWN)
                && syntax.kind == Kind::Remote
            {
                return Some(Self::remote(&wrapper, &command, scope, depth - 1));
            }
        }
        let is_computed = program.contains("$(") || program.contains('=');
        let program = if is_computed { "a computed command" } else { call.name() };
        let arguments =
            if call.is_inline_code || is_computed || lists("echo printf", program) { &[] } else { arguments };
        let subcommand = subcommand(program, arguments);
        let target = if subcommand.is_empty() { target(program, arguments) } else { None };
        Some(Self { program: program.chars().take(MAX_WORD_CHARS).collect(), subcommand, target, remote: None })
    }

    fn remote(wrapper: &Wrapper, command: &[String], scope: &Scope, depth: u32) -> Self {
        let (place, verbs) = wrapper.operands.split_last().map_or(("", &[][..]), |(place, verbs)| (place, verbs));
        let tool = [std::slice::from_ref(&wrapper.name), verbs].concat().join(" ");
        let is_plain = place.len() <= MAX_WORD_CHARS && !place.contains(['$', ' ']);
        let place = if is_plain { place.to_owned() } else { String::new() };
        // ssh gives its words to a shell.
        let calls =
            if wrapper.name == "ssh" { calls::of_shell("sh", &command.join(" ")) } else { calls::of_argv(command) };
        match Self::read(&calls, scope, depth) {
            Some(inner) => Self { remote: Some((tool, place)), ..inner },
            None => Self { program: tool, target: Some(place).filter(|place| !place.is_empty()), ..Self::default() },
        }
    }

    /// The words that a job's name can be made of.
    pub fn name_parts(&self) -> Vec<&str> {
        let place = self.remote.iter().filter_map(|(_, place)| base_name(place).split(':').next());
        let program = SCRIPT_ENDINGS.iter().find_map(|ending| self.program.strip_suffix(ending));
        let target = self.target.as_deref().map(|target| base_name(target.trim_end_matches('/')));
        let words = match (self.program.as_str(), target) {
            ("run-parts", Some(folder)) => vec![folder],
            (whole, _) => {
                [program.unwrap_or(whole)].into_iter().chain(self.subcommand.iter().map(|it| &**it)).collect()
            }
        };
        place.chain(words).filter(|word| !word.is_empty()).collect()
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.program)?;
        self.subcommand.iter().chain(&self.target).try_for_each(|word| write!(f, " {word}"))?;
        match &self.remote {
            Some((tool, place)) if place.is_empty() => write!(f, " ({tool})"),
            Some((tool, place)) => write!(f, " ({tool} {place})"),
            None => Ok(()),
        }
    }
}

/// The words that `$TOOL`, `$(which tool)` or the same in backquotes stand for.
fn expand_program(word: &str, scope: &Scope) -> Vec<String> {
    let inner = word.strip_prefix("$(").and_then(|word| word.strip_suffix(')')).unwrap_or(word);
    match ["which ", "command -v "].iter().find_map(|lookup| inner.strip_prefix(lookup)) {
        Some(program) => vec![program.to_owned()],
        None if word.starts_with('$') => scope.split(word),
        None => vec![word.to_owned()],
    }
}

/// The first arguments that are neither an option nor an option's value. They end at a word that could be either a value
/// or a subcommand, since the place of those after it is unknown.
fn leading_operands(arguments: &[String]) -> Vec<&str> {
    let is_option = |word: &str| word.starts_with('-');
    let is_flag =
        |word: &str| word == "--" || word.contains('=') || lists(VERBOSITY_OPTIONS, word) || lists(FLAGS, word);
    let (mut operands, mut words) = (Vec::new(), arguments.iter().map(String::as_str).peekable());
    while let Some(word) = words.next() {
        if !is_option(word) {
            operands.push(word);
        } else if let Some(next) = words.next_if(|next| !is_flag(word) && !is_option(next))
            && !lists(OPTIONS_WITH_VALUE, word)
            && !next.starts_with(['/', '.', '~'])
        {
            break;
        }
    }
    operands
}

/// Whether a call only asks if something is up, as a watchdog does first.
fn is_probe(call: &Call) -> bool {
    lists("nc ping", call.name())
        || lists("systemctl service", call.name()) && call.words.iter().any(|word| lists("is-active status", word))
}

fn subcommand(program: &str, arguments: &[String]) -> Vec<String> {
    let count = if lists(TWO_WORD_TOOLS, program) { 2 } else { usize::from(lists(ONE_WORD_TOOLS, program)) };
    let is_unit = |word: &str| {
        lists("systemctl service", program)
            && word.len() <= MAX_WORD_CHARS
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    // A task of rake has its arguments in brackets, and a unit has its own after `@`.
    let words = leading_operands(arguments).into_iter().filter_map(|word| word.split(['[', '@']).next());
    words.take(count).take_while(|word| is_plain_word(word) || is_unit(word)).map(str::to_owned).collect()
}

/// Whether a word reads like `renew`, `s3` or `app:send-mail`.
fn is_plain_word(word: &str) -> bool {
    let is_plain_part = |part: &str| {
        let letters = part.trim_end_matches(|c: char| c.is_ascii_digit());
        // A digit may end only a short part.
        (letters == part || part.len() <= 3) && letters.len() <= 20 && letters.chars().all(|c| c.is_ascii_alphabetic())
    };
    word.len() <= MAX_WORD_CHARS
        && word.starts_with(|c: char| c.is_ascii_lowercase())
        && word.split([':', '_', '-', '.', '/']).all(is_plain_part)
        && !word.contains("://")
}

fn target(program: &str, arguments: &[String]) -> Option<String> {
    let is_script = |word: &str| SCRIPT_ENDINGS.iter().any(|ending| word.ends_with(ending));
    let url =
        arguments.iter().rev().filter(|word| word.starts_with("http")).find_map(|word| url::Url::parse(word).ok());
    if let Some(url) = url {
        // A script's name says what is called. The rest of a path may be a token.
        let file = url.path_segments()?.rfind(|segment| !segment.is_empty());
        let script = file.filter(|file| is_script(file) && is_plain_word(file));
        let host = url.domain().map(without_subdomains).or(url.host_str())?;
        return Some(script.map_or_else(|| host.to_owned(), |script| format!("{host} {script}")));
    }
    let is_shown = |word: &&str| {
        word.starts_with('/') && word.len() <= MAX_WORD_CHARS && (program == "run-parts" || is_script(word))
    };
    leading_operands(arguments).into_iter().find(is_shown).map(str::to_owned)
}

/// As `example.com` or `example.co.uk`. Some services put the token in a subdomain.
fn without_subdomains(domain: &str) -> &str {
    let labels: Vec<&str> = domain.rsplit('.').collect();
    let has_long_suffix =
        matches!(labels[..], [country, kind, ..] if country.len() == 2 && lists("ac co com edu gov net org", kind));
    let dot = domain.rmatch_indices('.').nth(if has_long_suffix { 2 } else { 1 });
    dot.map_or(domain, |(at, _)| &domain[at + 1..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_summary_has_the_real_program_and_its_subcommand_and_no_secret() {
        let variables = [("TOOL", "/usr/bin/php /srv/bin/console"), ("PHP", "php8.2"), ("KEY", "swordfish")];
        let variables = BTreeMap::from(variables.map(|(name, value)| (name.to_owned(), value.to_owned())));
        for (text, summary, name) in [
            ("php /srv/bin/console --env=prod app:send-mail -q", "console app:send-mail", "console app:send-mail"),
            ("$TOOL cache:clear $KEY", "console cache:clear", "console cache:clear"),
            ("cd /srv && nice $PHP artisan schedule:run", "artisan schedule:run", "artisan schedule:run"),
            ("`which python3` manage.py clearsessions", "manage.py clearsessions", "manage clearsessions"),
            (
                "test -x /usr/bin/certbot && perl -e 'sleep int(rand(43200))' && certbot -q renew",
                "certbot renew",
                "certbot renew",
            ),
            ("docker exec -u www-data cloud php -f /var/www/cron.php", "cron.php (docker exec cloud)", "cloud cron"),
            (
                "docker compose -f /a.yml exec -T app sh -c 'rake db:dump'",
                "rake db:dump (docker compose exec app)",
                "app rake db:dump",
            ),
            ("docker exec $(docker ps -qf name=db) vacuumdb", "vacuumdb (docker exec)", "vacuumdb"),
            ("docker run --rm -e KEY=swordfish backup:2", "docker run backup:2", "docker run"),
            ("docker system prune -af", "docker system prune", "docker system prune"),
            ("ssh -i key db1 'cd /srv && ./dump.sh'", "dump.sh (ssh db1)", "db1 dump"),
            ("cd / && run-parts --report /etc/cron.daily", "run-parts /etc/cron.daily", "cron.daily"),
            ("curl -fsS https://hc.example/ping/abc/start; /opt/backup.sh nightly", "backup.sh", "backup"),
            (
                "wget -qO- https://me:swordfish@example.com/wp-cron.php?k=swordfish",
                "wget example.com wp-cron.php",
                "wget",
            ),
            ("curl https://hooks.example/swordfish", "curl hooks.example", "curl"),
            ("aws s3 sync /srv s3://bucket", "aws s3 sync", "aws s3 sync"),
            ("mysqldump -u root -p swordfish --all-databases | gzip >/a.gz", "mysqldump", "mysqldump"),
            ("KEY=swordfish /opt/push.sh hunter2", "push.sh", "push"),
            ("python3 -c 'login(\"swordfish\")'", "python3", "python3"),
            ("runitor --ping-key swordfish --slug b -- /opt/backup.sh", "backup.sh", "backup"),
            ("cronitor exec --api-key swordfish d3x0c1 /opt/backup.sh", "backup.sh", "backup"),
            ("kubectl exec --token swordfish db -- pg_dump", "pg_dump (kubectl exec db)", "db pg_dump"),
            ("env db.password=swordfish java -jar a.jar", "a.jar", "a"),
            ("redis-cli auth swordfish", "redis-cli", "redis-cli"),
            ("echo swordfish >/run/token", "echo", "echo"),
            ("curl -x http://proxy.internal https://example.com/cron", "curl example.com", "curl"),
            ("expdp system/swordfish directory=d", "expdp", "expdp"),
            ("/opt/dump.sh root swordfish", "dump.sh", "dump"),
            ("/opt/backup.sh swordfish", "backup.sh", "backup"),
            ("/opt/backup.sh admin:swordfish", "backup.sh", "backup"),
            ("/opt/backup.sh /wJalrXUtnFEMI/K7MDENG+bPxRfiCYEXAMPLEKEY", "backup.sh", "backup"),
            ("/opt/with-lock /srv/jobs/sync.py swordfish", "with-lock /srv/jobs/sync.py", "with-lock"),
            ("php artisan user:create admin swordfish", "artisan user:create", "artisan user:create"),
            ("php artisan -n user:create swordfish", "artisan", "artisan"),
            ("console --env prod app:import", "console app:import", "console app:import"),
            ("git -C /srv pull swordfish", "git pull", "git pull"),
            ("systemctl set-environment KEY=swordfish", "systemctl set-environment", "systemctl set-environment"),
            ("systemctl start tunnel@swordfish", "systemctl start tunnel", "systemctl start tunnel"),
            ("service app login swordfish", "service app login", "service app login"),
            ("curl https://swordfish.m.example.net", "curl example.net", "curl"),
            ("curl https://swordfish.example.co.uk/sword.fish", "curl example.co.uk", "curl"),
            ("curl http://127.0.0.1:8080/cron.php", "curl 127.0.0.1 cron.php", "curl"),
            ("/opt/dump.sh mySwordfish", "dump.sh", "dump"),
            ("ddns-update correct-horse-battery", "ddns-update", "ddns-update"),
            ("rabbitmqctl change_password guest swordfish", "rabbitmqctl", "rabbitmqctl"),
            ("nc -z localhost 80 || service apache2 restart", "service apache2 restart", "service apache2 restart"),
            ("systemctl is-active -q db || systemctl start db", "systemctl start db", "systemctl start db"),
            ("cd /srv && sleep 5", "sleep", "sleep"),
            ("$RUNTIME $APP/bin/console app:import", "console app:import", "console app:import"),
            ("sshpass -p swordfish rsync -a db1:/a .", "rsync", "rsync"),
            ("dotnet /opt/App.dll sync", "App.dll", "App.dll"),
            ("ping -c1 gateway", "ping", "ping"),
            ("uv run --env-file .env sync.py", "sync.py", "sync"),
            ("bundle exec rake 'reports:send[swordfish]'", "rake reports:send", "rake reports:send"),
            ("$(cat /swordfish) now", "a computed command", "a computed command"),
        ] {
            let found = Summary::of(&calls::of_shell("/bin/sh", text), variables.clone()).unwrap();
            assert_eq!((found.to_string().as_str(), found.name_parts().join(" ").as_str()), (summary, name), "{text}");
        }
    }
}

//! Completions, man pages and the container examples.

use std::path::Path;
use std::process::Command;

use solocron::model::Sources;

use crate::support::*;

/// The commands that `--help` lists.
fn commands(sandbox: &Sandbox) -> Vec<String> {
    let help = sandbox.run(&["--help"]).expect(0).stdout;
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    listed.map_while(|line| Some(line.split_whitespace().next()?.to_owned())).collect()
}

#[test]
fn bash_completes_the_listed_commands_and_their_options() {
    let sandbox = Sandbox::new();
    let complete = |words: &[&str]| {
        let script = r#"source <(solocron completions bash)
            COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
            _solocron solocron "${@: -1}" "${@: -2:1}"
            printf '%s\n' "${COMPREPLY[@]}""#;
        let offered = Ran::of(sandbox.program("bash").args(["-c", script, "bash", "solocron"]).args(words));
        offered.expect(0).stdout.lines().map(str::to_owned).collect::<Vec<_>>()
    };
    let offered: Vec<String> = complete(&[""]).into_iter().filter(|word| !word.starts_with('-')).collect();
    assert_eq!(offered, commands(&sandbox));
    assert_eq!(complete(&["daemon", "--det"]), ["--detach-runs"]);
    assert_eq!(complete(&["run", "--state"]), ["--state-dir"]);
    assert_eq!(complete(&["daemon", "--log-format", ""]), ["text", "json"]);
}

#[test]
fn every_shell_gets_completions_and_a_closed_pipe_is_no_error() {
    let sandbox = Sandbox::new();
    for shell in ["bash", "zsh", "fish", "elvish", "powershell"] {
        assert!(sandbox.run(&["completions", shell]).expect(0).stdout.contains("detach-runs"));
        let (_, closed) = std::io::pipe().unwrap();
        assert_eq!(Ran::of(sandbox.solocron(&["completions", shell]).stdout(closed)).expect(0).stderr, "");
    }
    assert!(sandbox.run(&["completions", "tcsh"]).expect(2).stderr.contains("bash"));
}

#[test]
fn every_command_and_key_is_in_a_man_page_that_groff_accepts() {
    if !available("groff", Command::new("groff").arg("--version").output().is_ok()) {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.run(&["manual", "{dir}/man"]).expect(0);
    let page = |name: &str| {
        let shown =
            Ran::of(sandbox.program("groff").args(["-man", "-ww", "-Tascii", "-P-cbou", "-rLL=2000n", name])).expect(0);
        assert_eq!(shown.stderr, "", "{name}");
        shown.stdout
    };
    let (commands, main) = (commands(&sandbox), page("man/man1/solocron.1"));
    for command in commands.iter().filter(|command| *command != "help") {
        assert!(main.contains(&format!("solocron-{command}(1)")), "{command}");
        assert!(page(&format!("man/man1/solocron-{command}.1")).contains(&format!("solocron {command}")));
    }
    assert_eq!(std::fs::read_dir(sandbox.path("man/man1")).unwrap().count(), commands.len());

    let (table, schema) = (page("man/man5/solocron.toml.5"), solocron::table::schema());
    for key in schema["properties"]["jobs"]["additionalProperties"]["properties"].as_object().unwrap().keys() {
        assert!(table.lines().any(|line| line.split_whitespace().next() == Some(key)), "{key}");
    }
    sandbox.table(&table[table.find("EXAMPLE").unwrap() + 7..table.find("SEE ALSO").unwrap()]);
    assert!(sandbox.run(&["check"]).expect(0).stdout.contains("backup"));
}

#[test]
fn the_container_examples_grace_periods_let_a_run_finish() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("packaging/container");
    let loaded = solocron::loader::load(&Sources { config: Some(folder.join("solocron.toml")), ..Sources::default() });
    assert!(loaded.problems.is_empty(), "{:?}", loaded.problems);
    let needed = loaded
        .table
        .jobs
        .iter()
        .map(|job| job.supervision.shutdown_wait.unwrap() + job.supervision.kill_delay_at_shutdown())
        .max()
        .unwrap();
    for (file, key) in [("compose.yaml", "stop_grace_period: "), ("kubernetes.yaml", "terminationGracePeriodSeconds: ")]
    {
        let text = std::fs::read_to_string(folder.join(file)).unwrap();
        let seconds = text.lines().find_map(|line| line.trim().strip_prefix(key)).unwrap().trim_end_matches('s');
        assert!(seconds.parse::<u64>().unwrap() > needed.as_secs(), "{file}");
    }
}

#[test]
fn the_container_examples_table_passes_the_strict_check_and_their_probes_pass() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("packaging/container");
    let read = |file: &str| std::fs::read_to_string(folder.join(file)).unwrap();
    let sandbox = Sandbox::with_table(&read("solocron.toml"));
    sandbox.run(&["check", "--strict"]).expect(0);
    let _daemon = sandbox.daemon();
    for (file, start) in [("compose.yaml", "test: [CMD, solocron, "), ("kubernetes.yaml", "command: [solocron, ")] {
        let text = read(file);
        let probe = text.lines().find_map(|line| line.trim().strip_prefix(start)?.strip_suffix(']')).unwrap();
        let args: Vec<&str> = probe.split(", ").collect();
        eventually("the probe to pass", || sandbox.run(&args).stdout == "ready\n");
    }
}

use clap::{ArgMatches, CommandFactory};

use super::*;
use crate::{Hearth, size::Size};

fn parse(words: &[&str], text: &str) -> anyhow::Result<(ArgMatches, Credentials)> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, text)?;
    let words = ["hearth"].iter().chain(words).chain(&["--config"]).map(OsString::from);
    let arguments: Vec<_> = words.chain([file.path().into()]).collect();
    let (command, credentials) = apply(Hearth::command(), &arguments)?;
    let (_, matches) = command.try_get_matches_from(arguments)?.remove_subcommand().unwrap();
    Ok((matches, credentials))
}

#[test]
fn a_file_saved_on_windows_fills_what_the_flags_leave() {
    let text = "\u{FEFF}dram = '1Gi'\r\nnvme = 0\r\ndecode = 2\r\ndata-dir = 'here'\r\n\
                [[tenant]]\r\nname = 'red'\r\napi_keys = ['r1']\r\n";
    let (matches, credentials) = parse(&["up", "--decode", "3"], text).unwrap();
    assert_eq!(matches.get_one("dram"), Some(&Size(1 << 30)));
    assert_eq!(matches.get_one("nvme"), Some(&Size(0)));
    assert_eq!(matches.get_one("decode"), Some(&3_usize));
    assert_eq!(matches.get_one("data_dir"), Some(&PathBuf::from("here")));
    assert!(credentials.access != AccessTables::default());
}

#[test]
fn one_file_serves_every_role() {
    let text = "etcd = ['a:1', 'b:1']\ndram = '1Gi'\nhttp = '[::1]:0'\ncluster_secret = 's'";
    for role in ["gateway", "scheduler", "worker"] {
        let (matches, credentials) = parse(&[role], text).unwrap();
        assert!(matches.get_many::<String>("etcd").unwrap().eq(["a:1", "b:1"]));
        assert_eq!(credentials.cluster_secret.unwrap(), "s");
    }
}

#[test]
fn mistakes_are_named_with_their_line() {
    let cases = [
        ("decode = 1\ndrum = '1Gi'", "line 2: unknown field `drum`; did you mean `dram`?"),
        ("data_dir = 'a'\n\ndata-dir = 'b'", "line 3: `data-dir` is set twice"),
        ("cluster_secret = 1234", "line 1: `cluster_secret`: it takes a string"),
        ("endpoint = 'a:1'", "line 1: unknown field `endpoint`"),
        ("dram = 'lots'", "line 1: `dram`: \"lots\" is not a size"),
        ("\ndram = ['1Gi']", "line 2: `dram`: it takes a string or a number"),
        (
            "inter_token_target = '2.5s'\nttft_target = 2",
            "line 2: `ttft_target`: \"2\" is not a time",
        ),
        ("disaggregate = 'often'", "`disaggregate`: \"often\" is not one of auto, always, never"),
        ("[prices]\nwrite_1h = 3\nread = -1", "line 3: `prices.read`: a price is 0 or more"),
        ("[[global_prefix]]\ntext = 'Be brief.'", "line 2: unknown field `text`"),
        ("[[tenant]]\nname = 'red'\napi_key = 'r1'", "line 3: unknown field `api_key`"),
    ];
    for (text, expected) in cases {
        let error = parse(&["up"], text).err().unwrap().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn every_setting_has_its_variable() {
    let command = Hearth::command();
    for role in command.get_subcommands() {
        for flag in settings(role) {
            let name = flag.get_long().unwrap();
            let variable = format!("HEARTH_{}", name.to_uppercase().replace('-', "_"));
            assert_eq!(flag.get_env(), Some(variable.as_ref()));
        }
    }
}

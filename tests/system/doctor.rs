//! `hearth doctor` and `hearth completions`.

use std::fs;

use serde_json::Value;
use tokio::process::Command;

use crate::{
    etcd::lasting_address,
    server::{folder, hearth, output_of},
};

#[tokio::test]
async fn the_doctor_fails_what_would_stop_a_role_and_leaves_nothing_behind() {
    let site = folder();
    let (data_dir, config) = (site.path().join("data"), site.path().join("hearth.toml"));
    let examine = async |settings: &str| {
        fs::write(&config, format!("data_dir = {data_dir:?}\n{settings}")).unwrap();
        let output = hearth(&["doctor", "--json", "--config"]).arg(&config).output().await.unwrap();
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(report["ok"], output.status.success());
        let checks = report["checks"].as_array().unwrap().iter();
        let failed: Vec<_> = checks.filter(|check| check["status"] == "failed").collect();
        assert!(failed.iter().all(|check| check["remedy"].is_string()), "{report}");
        failed.iter().map(|check| check["check"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(examine("").await, "");
    let etcd = lasting_address();
    let impossible = format!("device = 'cuda:99'\ndram = '1PB'\nnvme = '100PB'\netcd = '{etcd}'");
    assert_eq!(examine(&impossible).await, "gpu memory disk etcd");
    assert_eq!(examine(&format!("nvme_dir = {:?}", config.join("below-a-file"))).await, "disk");
    assert_eq!(fs::read_dir(&site).unwrap().count(), 1);
}

#[tokio::test]
async fn bash_completes_commands_and_flags() {
    let script = output_of(hearth(&["completions", "bash"]), "").await;
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, script).unwrap();
    let complete = r#"source "$0"; COMP_WORDS=(hearth gateway --tls-c); COMP_CWORD=2
        _hearth hearth --tls-c gateway; echo "${COMPREPLY[@]}""#;
    let output = Command::new("bash").args(["-c", complete]).arg(file.path()).output().await;
    assert_eq!(output.unwrap().stdout, b"--tls-cert\n");
}

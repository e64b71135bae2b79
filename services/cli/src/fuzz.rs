//! Mutants of the settings, files and streams that the command reads.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs;
use std::time::Instant;

use clap::CommandFactory;
use hearth_engine::{Backend, Loaded, SimConfig};
use hearth_fuzz::{Fuzz, Input};
use hearth_simulator::trace::Trace;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::bench::replay::completions::read_stream;
use crate::bench::replay::transcript::{Role, Transcript};
use crate::size::Size;
use crate::{Hearth, config_file, output, table};

/// Users may be quoted at any length, since they read their own text at their own terminal.
fn brief(error: impl std::fmt::Display) -> String {
    format!("{:.500}", format!("{error:#}"))
}

#[test]
fn a_size_is_refused_or_is_about_its_number() {
    let samples = ["256MiB", "20 GB", "1.5Gi", "4096"].map(String::from);
    Fuzz::new(2000).run(&samples, |text| {
        let Size(bytes) = text.parse().map_err(brief)?;
        let digits = text.trim_end_matches(|it: char| it.is_alphabetic() || it.is_whitespace());
        let number: f64 = digits.trim().parse().unwrap();
        assert!(number >= 0.0 && number.floor() <= bytes as f64, "it is read as {bytes}");
        assert!(bytes as f64 <= number * 2_f64.powi(60), "it is read as {bytes}");
        Ok::<_, String>(())
    });
}

#[test]
fn a_model_and_its_simulation_are_refused_or_have_sizes_that_fit() {
    let sample = json!({
        "model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "vocab_size": 300,
        "max_position_embeddings": 512, "rms_norm_eps": 1e-5, "rope_theta": 5000,
        "rope_scaling": { "rope_type": "yarn", "factor": 4, "beta_fast": 32 },
        "sim": "step=0.006,token-bytes=128, chunk=2048,reply=20,tool=read",
    });
    let folder = TempDir::new().unwrap();
    Fuzz::new(500).run(&[sample], |config| {
        let sim: SimConfig = config["sim"].as_str().unwrap_or_default().parse().map_err(brief)?;
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        let spec = Loaded::load(folder.path(), &Backend::Sim(sim)).map_err(brief)?.spec();
        for size in [spec.window_tokens, spec.vocabulary, spec.block_bytes, spec.chunk_tokens] {
            assert!((1..=u32::MAX as usize).contains(&size), "a size of {size}");
        }
        Ok::<_, String>(())
    });
}

#[test]
fn a_config_file_is_refused_with_its_line_and_without_its_secrets() {
    let sample = r#"dram = "1Gi"
nvme_dir = ["a", "b"]
ttft_target = "2.5s"
decode = 2
cluster_secret = "SECRET"
operator_keys = ["SECRET"]
[prices]
read = 0.1
[compaction]
auto_tokens = 9000
line_caps = { read = 20 }
[compaction.tenant.red]
enabled = false
[[global_prefix]]
system = "Be brief."
tools = [{ name = "read", schema = '{"type": "object"}' }]
[[tenant]]
name = "red"
api_keys = ["SECRET"]
pool_bytes = 4096
requests_per_minute = 60
"#;
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut arguments = ["hearth", "up", "--config"].map(OsString::from).to_vec();
    arguments.push(file.path().into());
    let read = |text: &str| {
        fs::write(&file, text).unwrap();
        let (command, _) = config_file::apply(Hearth::command(), &arguments).map_err(brief)?;
        command.try_get_matches_from(&arguments).expect("the file was checked");
        Ok(())
    };
    let has_line = |refusal: &String| assert!(refusal.contains(", line "), "{refusal}");
    let fuzz = || Fuzz::new(60).with_memory(8 << 20);
    fuzz().run(&[sample.to_owned()], |text| read(text).inspect_err(has_line));

    fuzz().run(&[toml::from_str::<Value>(sample).unwrap()], |tree| {
        let text = toml::to_string(tree).map_err(brief)?;
        // A mutation may also copy a secret to where other text belongs.
        let mut public = tree.clone();
        for place in ["/cluster_secret", "/operator_keys", "/tenant/0/api_keys"] {
            public.pointer_mut(place).map(Value::take);
        }
        read(&text).inspect_err(has_line).inspect_err(|refusal| {
            assert!(
                !refusal.contains("SECRET") || public.to_string().contains("SECRET"),
                "{refusal}"
            );
        })
    });
}

#[test]
fn a_trace_is_refused_with_its_line_or_is_in_order() {
    let call = json!({ "t": 9.5, "in": 128, "out": 1, "hash_ids": [1, 7], "api_time": 2.5 });
    let samples = [
        json!({ "timestamp": 1500, "input_length": 1100, "output_length": 7, "hash_ids": [0, 1, 5] }),
        json!({ "start": 40, "block_size": 64, "hash_id_scope": "local", "requests": [
            call,
            { "t": 3, "type": "subagent", "requests": [call] },
            { "t": 12, "stop": "end_turn", "subagent": true, "hash_runs": [[1, 2], [7, 1]] },
        ] }),
    ];
    let file = tempfile::NamedTempFile::new().unwrap();
    let read = |text: &[u8]| {
        fs::write(&file, text).unwrap();
        let trace = Trace::read(file.path()).map_err(brief).inspect_err(|refusal| {
            assert!(refusal.contains(", line ") || refusal.contains("no requests"), "{refusal}");
        })?;
        assert!(trace.requests.is_sorted_by_key(|request| request.arrival));
        for request in &trace.requests {
            let blocks = request.block_ids(1024).len() as u64 * 1024;
            assert!(blocks <= request.prompt_tokens / trace.block_tokens + 2);
        }
        Ok::<_, String>(())
    };
    Fuzz::new(500).run(&samples, |record| read(&record.to_bytes()));
    let texts = [format!("{0}\n{0}\n", samples[0]), format!("{:#}", samples[1])];
    Fuzz::new(500).run(&texts, |text| read(text.as_bytes()));
}

#[test]
fn a_transcript_is_refused_or_each_prompt_ends_with_the_user() {
    let sample = json!({ "system": "Be brief.", "messages": [
        { "role": "user", "content": [{ "type": "text", "text": "Read é." }] },
        { "role": "assistant", "content": [{ "type": "tool_use", "name": "read", "input": { "a": 1.0 } }] },
        { "role": "user", "content": [{ "type": "tool_result", "content": "A." }] },
    ] });
    Fuzz::new(1000).run(&[sample], |json| {
        let transcript = Transcript::parse(&json.to_string(), 200).map_err(brief)?;
        for prompt in (0..transcript.turns()).map(|turn| transcript.prompt(turn)) {
            assert!(prompt.last().unwrap().role == Role::User);
            assert!(prompt.iter().map(|it| it.content.chars().count()).sum::<usize>() <= 200);
        }
        Ok::<_, String>(())
    });
}

#[test]
fn a_stream_reads_the_same_however_it_is_cut() {
    let usage = json!({ "prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": { "cached_tokens": 4 } });
    let first = json!({ "choices": [{ "delta": { "content": "é" } }] });
    let sample = format!(
        ": ping\r\n\r\ndata: {first}\n\ndata:{}\n\ndata: [DONE]\n\n",
        json!({ "usage": usage })
    );
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    Fuzz::new(500).run(&[sample], |text| {
        let [whole, cut] = [usize::MAX, 3].map(|length| {
            let pieces = text.as_bytes().chunks(length).map(|it| Ok::<_, Infallible>(it.to_vec()));
            let body = reqwest::Body::wrap_stream(futures::stream::iter(Vec::from_iter(pieces)));
            let read = read_stream(axum::http::Response::new(body).into(), Instant::now());
            let read = runtime.block_on(read).map_err(brief)?;
            Ok::<_, String>((read.prompt_tokens, read.cached_tokens, read.output_tokens))
        });
        assert_eq!(whole, cut);
        whole.map(drop)
    });
}

#[test]
fn no_text_steers_a_terminal() {
    Fuzz::new(500).run(&["a\x1b[2Jb\r\n\u{9b}c\u{202e}世界 and a long name".to_owned()], |text| {
        let is_control = |it: char| it.is_control() && !matches!(it, '\n' | '\t');
        assert!(!output::printable(text).contains(is_control));
        let json = output::escape_json(&json!(text).to_string(), char::is_control);
        assert!(!json.contains(char::is_control));
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), *text);

        let mut table = table::Table::new(1, ["NAME", "TURNS"]);
        table.push([text, "1"]);
        assert!(
            !table
                .lines(usize::MAX)
                .concat()
                .contains(|it: char| it.is_control() || it == '\u{202e}')
        );
        Ok::<_, Infallible>(())
    });
}

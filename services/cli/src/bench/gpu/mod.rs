//! `hearth bench gpu`: proves the CUDA engine and the HBM tier on a card, then times them.
//!
//! It needs no network and no model. A failure ends only its own part, so one run shows all of them.

mod checks;
mod figures;
mod rig;
mod shapes;
#[cfg(test)]
mod tests;

use anyhow::{Context, bail, ensure};
use hearth_engine::{Checkpoint, Device, Model, compare_kernels};
use serde_json::{Map, Value, json};

use self::{
    checks::{CHECKS, Subject, TOLERANCE},
    figures::{CASES, Memory},
};
use crate::output::{self, printable, round};

#[derive(clap::Args)]
pub struct Args {
    /// The GPU
    #[arg(long, env = "HEARTH_DEVICE", value_name = "cuda:N", default_value = "cuda:0")]
    device: Device,
    /// Print one JSON object, and the lines for people on standard error
    #[arg(long)]
    json: bool,
}

/// Results by section. Each is shown as soon as it is known.
#[derive(Default)]
struct Report {
    json: bool,
    sections: Map<String, Value>,
    failures: usize,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let mut report = Report { json: args.json, ..Report::default() };
    let device @ Device::Cuda(ordinal) = args.device else {
        bail!("--device must be a CUDA GPU; `hearth bench engine` times the CPU");
    };
    let tiny = Model::new(&Checkpoint::seeded(shapes::tiny())?, device)?;
    let gpu = tiny.gpu().context("the model is not on a GPU")?;
    drop(tiny);
    report.show(
        &gpu.name,
        &format!("{:.0} GB/s of memory bandwidth", gpu.memory_bytes_per_s / 1e9),
    )?;

    for (shape, config) in [("tiny", shapes::tiny()), ("8B cut", shapes::llama_8b_cut())] {
        let checkpoint = Checkpoint::seeded(config)?;
        report.attempt(shape, |report| {
            let model = Model::new(&checkpoint, device)?;
            let on_cpu = Model::new(&checkpoint, Device::Cpu)?;
            check(report, shape, &Subject { model, on_cpu })
        })?;
        report.attempt(shape, |report| {
            compare_kernels(&checkpoint, ordinal)?.iter().try_for_each(|kind| {
                let name = format!("{} kernels against plain", kind.kernels);
                report.judge(shape, &name, kind.error, kind.tolerance)
            })
        })?;
    }

    let mut kernels = None;
    report.attempt(shapes::LLAMA_8B_NAME, |report| {
        let config = shapes::llama_8b();
        let weight_bytes = shapes::weight_bytes(&config);
        let model = Model::new(&Checkpoint::seeded(config)?, device)?;
        kernels = model.gpu().map(|gpu| gpu.kernels);
        report.show(shapes::LLAMA_8B_NAME, &format!("{} kernels", kernels.unwrap_or_default()))?;
        report.attempt("copies", |report| figures::copies(report, ordinal, model.block_bytes()))?;
        let memory = Memory { weight_bytes, bytes_per_s: gpu.memory_bytes_per_s };
        figures::engine(report, &model, &CASES, &memory)
    })?;

    if args.json {
        let mut object = json!({
            "gpu": gpu.name, "memory_gb_s": round(gpu.memory_bytes_per_s / 1e9, 0),
            "shape": shapes::LLAMA_8B_NAME, "kernels": kernels, "passed": report.failures == 0,
        });
        report.sections.into_iter().for_each(|(section, entries)| object[section] = entries);
        output::print_json(&object)?;
    }
    ensure!(report.failures == 0, "{} of the parts failed", report.failures);
    Ok(())
}

fn check(report: &mut Report, shape: &str, subject: &Subject) -> anyhow::Result<()> {
    CHECKS.iter().try_for_each(|(name, check)| {
        report.attempt(&format!("{shape}: {name}"), |report| {
            report.judge(shape, name, check(subject)?, TOLERANCE)
        })
    })
}

impl Report {
    fn show(&self, case: &str, result: &str) -> anyhow::Result<()> {
        let line = format!("{case:<48} {result}\n");
        if self.json {
            eprint!("{}", printable(&line));
        } else {
            output::print(&line)?;
        }
        Ok(())
    }

    fn add(&mut self, section: &str, entry: Value, case: &str, result: &str) -> anyhow::Result<()> {
        if let Value::Array(entries) = self.sections.entry(section).or_insert(json!([])) {
            entries.push(entry);
        }
        self.show(case, result)
    }

    fn judge(&mut self, shape: &str, name: &str, error: f32, tolerance: f32) -> anyhow::Result<()> {
        let passed = error <= tolerance;
        self.failures += usize::from(!passed);
        let entry = json!({
            "shape": shape, "name": name, "error": round(error.into(), 4),
            "tolerance": round(tolerance.into(), 4), "passed": passed,
        });
        let verdict = if passed { "ok" } else { "FAILED" };
        let result = format!("{verdict}: off by {error:.4}, of at most {tolerance}");
        self.add("checks", entry, &format!("{shape}: {name}"), &result)
    }

    /// Runs a part, and records its error in place of returning it.
    fn attempt(
        &mut self,
        part: &str,
        run: impl FnOnce(&mut Self) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let Err(error) = run(self) else { return Ok(()) };
        self.failures += 1;
        let cause = format!("{error:#}");
        self.add(
            "errors",
            json!({ "part": part, "cause": cause }),
            part,
            &format!("FAILED: {cause}"),
        )
    }
}

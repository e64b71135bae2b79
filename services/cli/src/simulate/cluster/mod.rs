//! `hearth simulate cluster`: replays a trace on each of several clusters, and gives the results as
//! a table or a plot.

mod sweep;

use std::{collections::BTreeMap, path::PathBuf};

use hearth_simulator::{
    cluster::{CAPACITY_TTFT, Outcome, Workload},
    plot::{Plot, Series},
};
use rayon::prelude::*;
use serde_json::json;

use self::sweep::{Axis, Point, Sweep};
use super::TraceOptions;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    trace: TraceOptions,
    #[command(flatten)]
    sweep: Sweep,
    /// Find the highest load at which the p90 TTFT is within 10 s
    #[arg(long, conflicts_with = "load")]
    capacity: bool,
    /// Write an SVG plot
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let points = args.sweep.points()?;
    let workload = Workload::new(args.trace.read()?)?;
    let simulate = |mut point: Point| {
        if args.capacity {
            let (load, outcome) = point.cluster.capacity(&workload)?.unzip();
            point.cluster.load = load.unwrap_or(0.0);
            return anyhow::Ok((point, outcome));
        }
        Ok((point, Some(point.cluster.run(&workload)?)))
    };
    let runs: Vec<_> = points.into_par_iter().map(simulate).collect::<Result<_, _>>()?;

    if args.json {
        let runs: Vec<_> = runs.iter().map(describe).collect();
        output::print_json(&json!({ "simulated": true, "runs": runs }))?;
    } else {
        let loads = if args.capacity {
            format!(", each cluster at the highest load with a p90 TTFT within {CAPACITY_TTFT:?}")
        } else {
            String::new()
        };
        output::print(&format!("Simulated{loads}. Sizes are for one worker.\n\n{}", table(&runs)))?;
    }
    match &args.plot {
        Some(path) => super::write_plot(path, &plot(args, &runs)),
        None => Ok(()),
    }
}

fn describe((point, outcome): &(Point, Option<Outcome>)) -> serde_json::Value {
    let hardware = point.cluster.hardware;
    let mut run = json!({
        "policy": point.policy.to_string(),
        "load": point.cluster.load,
        "prefill_workers": hardware.prefill_workers,
        "decode_workers": hardware.decode_workers,
        "hbm_bytes": hardware.hbm_bytes,
        "dram_bytes": hardware.dram_bytes,
        "nvme_bytes": hardware.nvme_bytes,
    });
    for (name, value) in json!(outcome).as_object().into_iter().flatten() {
        run[name] = value.clone();
    }
    run
}

fn table(runs: &[(Point, Option<Outcome>)]) -> String {
    let results = ["TTFT P50", "P90", "TOKEN P90", "MISSES", "RECOMPUTED", "FETCHED"];
    let settings = Axis::ALL.map(|axis| axis.name().to_uppercase());
    let mut rows = vec![row("POLICY".into(), settings, results.map(String::from))];
    for (point, outcome) in runs {
        let settings = Axis::ALL.map(|axis| axis.show(&point.cluster));
        let results = outcome.as_ref().map_or(["-"; 6].map(String::from), cells);
        rows.push(row(point.policy.to_string(), settings, results));
    }
    output::table(&rows)
}

fn row(policy: String, settings: [String; 6], results: [String; 6]) -> [String; 13] {
    let mut cells = [policy].into_iter().chain(settings).chain(results);
    std::array::from_fn(|_| cells.next().unwrap_or_default())
}

fn cells(outcome: &Outcome) -> [String; 6] {
    let seconds = |ttft: Option<f64>| ttft.map_or("miss".into(), |ttft| format!("{ttft:.2} s"));
    let percent = |part: f64, whole: f64| format!("{:.1}%", 100.0 * part / whole.max(1.0));
    [
        seconds(outcome.ttft_p50_seconds),
        seconds(outcome.ttft_p90_seconds),
        outcome.inter_token_p90_seconds.map_or("-".into(), |gap| format!("{:.0} ms", gap * 1e3)),
        percent((outcome.refused + outcome.too_long) as f64, outcome.requests as f64),
        percent(outcome.recomputed_tokens as f64, outcome.prompt_tokens as f64),
        percent(outcome.fetched_tokens as f64, outcome.prompt_tokens as f64),
    ]
}

/// The first setting that is swept runs along the plot, and the others tell its lines apart.
fn plot(args: &Args, runs: &[(Point, Option<Outcome>)]) -> Plot {
    let swept = args.sweep.swept();
    let (along, others) = swept.split_first().unwrap_or((&Axis::Decode, &[]));
    let mut lines = BTreeMap::<_, Vec<_>>::new();
    for (Point { policy, cluster }, outcome) in runs {
        let settings =
            others.iter().map(|axis| format!(", {} {}", axis.name(), axis.show(cluster)));
        let p90 = outcome.as_ref().and_then(|outcome| outcome.ttft_p90_seconds);
        let height = if args.capacity { Some(cluster.load) } else { p90.filter(|&p90| p90 > 0.0) };
        let line = lines.entry(format!("{policy}{}", settings.collect::<String>())).or_default();
        line.extend(height.map(|height| (along.value(cluster), height)));
        line.sort_by(|one: &(f64, f64), other| one.0.total_cmp(&other.0));
    }
    let (title, y_label) =
        if args.capacity { ("Capacity", "load") } else { ("p90 time to first token", "seconds") };
    Plot {
        title: title.into(),
        x_label: along.label(),
        y_label: y_label.into(),
        log_x: false,
        log_y: !args.capacity,
        series: lines.into_iter().map(|(name, points)| Series { name, points }).collect(),
    }
}

"""The alerts and the dashboard's queries, under promtool. `test_trial.py` checks their metrics."""

import json
import re
from pathlib import Path

from .programs import ROOT, run

ALERTS = ROOT / "deploy/monitoring/alerts.yaml"
DASHBOARD = ROOT / "deploy/monitoring/dashboard.json"

# For each alert, series that fire it and series that come close. `A+B` starts at A and gains B a minute.
CASES: dict[str, dict[str, tuple[str, str]]] = {
    "NoDecodeWorker": {
        'hearth_members{role="decode"}': ("0+0", "0+0"),
        'hearth_members{role="both"}': ("0+0", "1+0"),
    },
    "NoScheduler": {'hearth_members{role="scheduler"}': ("0+0", "1+0")},
    "ProcessDown": {'up{job="hearth"}': ("0+0", "1+0")},
    "TurnsFailing": {
        'hearth_turns_total{outcome="failed"}': ("0+20", "0+5"),
        'hearth_turns_total{outcome="stop"}': ("0+1000", "0+1000"),
    },
    "Overloaded": {
        'hearth_scheduler_placements_total{outcome="overloaded"}': ("0+10", "0+2"),
        'hearth_scheduler_placements_total{outcome="local"}': ("0+100", "0+100"),
    },
    "SlowFirstToken": {
        'hearth_ttft_seconds_bucket{le="5.12"}': ("0+50", "0+95"),
        'hearth_ttft_seconds_bucket{le="20.48"}': ("0+100", "0+100"),
        'hearth_ttft_seconds_bucket{le="+Inf"}': ("0+100", "0+100"),
    },
    "WorkersSilent": {"hearth_silent_workers": ("1+0", "0+0")},
    "LowHitRate": {
        'hearth_cached_tokens_total{tier="dram"}': ("0+100", "0+100"),
        "hearth_prompt_tokens_total": ("0+100000", "0+1000"),
    },
    "PoolTooSmall": {
        'hearth_wanted_again_blocks_total{reason="capacity"}': ("0+40", "0+10"),
        'hearth_evicted_blocks_total{reason="capacity"}': ("0+100", "0+100"),
    },
    "DramBelowHbm": {
        'hearth_tier_capacity_bytes{tier="dram"}': ("96+0", "160+0"),
        'hearth_tier_capacity_bytes{tier="hbm"}': ("120+0", "120+0"),
    },
    "NvmeWritesFailing": {"hearth_nvme_write_failures_total": ("0+1", "5+0")},
    "HandOffsFailing": {"hearth_failed_hand_offs_total": ("0+1", "5+0")},
    "DamagedBlocks": {'hearth_evicted_blocks_total{reason="damaged"}': ("0+1", "5+0")},
}


def test_each_alert_fires_when_it_should_and_only_then(tmp_path: Path) -> None:
    run("promtool", "check", "rules", ALERTS)
    assert set(re.findall(r"alert: Hearth(\w+)", ALERTS.read_text())) == set(CASES)
    tests = []
    for alert, series in CASES.items():
        firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
        fires = [{"labels": f'{{alertname="Hearth{alert}"}}', "value": 1}]
        for side, expected in enumerate([fires, []]):
            inputs = [{"series": name, "values": f"{series[name][side]}x60"} for name in series]
            check = {"expr": firing, "eval_time": "1h", "exp_samples": expected}
            tests.append({"name": alert, "input_series": inputs, "promql_expr_test": [check]})
    suite = {"rule_files": [str(ALERTS)], "tests": [{"interval": "1m"} | test for test in tests]}
    (tmp_path / "suite.json").write_text(json.dumps(suite))
    run("promtool", "test", "rules", tmp_path / "suite.json")


def test_each_query_of_the_dashboard_is_promql(tmp_path: Path) -> None:
    panels = json.loads(DASHBOARD.read_text().replace("$__rate_interval", "1m"))["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", [])]
    rules = [{"record": f"query:{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules.json").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    assert f"{len(queries)} rules found" in run(
        "promtool", "check", "rules", tmp_path / "rules.json"
    )
    assert queries

# Prometheus alerting rules. docs/monitoring.md says how to load them.
groups:
  - name: hearth-serving
    rules:
      - alert: HearthNoDecodeWorker
        expr: max by (namespace, release) (hearth_members{role=~"decode|both"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No worker can write replies, so every turn is refused.
          description: Read the decode workers' logs. One that is loading its model has not joined yet.

      - alert: HearthNoScheduler
        expr: max by (namespace, release) (hearth_members{role="scheduler"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No scheduler is up, so turns run without disaggregation or peers' caches.
          description: Read the schedulers' logs, and check that they reach etcd.

      - alert: HearthProcessDown
        expr: up{job="hearth"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer on its metrics port."
          description: A gateway's gRPC sessions are unavailable for as long as it is down.

      - alert: HearthTurnsFailing
        expr: |
          sum by (namespace, release) (rate(hearth_turns_total{outcome="failed"}[5m]))
            / sum by (namespace, release) (rate(hearth_turns_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of turns fail."
          description: The gateways log the cause of each, as "a turn failed".

      - alert: HearthOverloaded
        expr: |
          sum by (namespace, release) (rate(hearth_scheduler_placements_total{outcome="overloaded"}[5m]))
            / sum by (namespace, release) (rate(hearth_scheduler_placements_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of turns are refused for lack of room or time."
          description: Add prefill workers if their backlog is high, and decode workers if their KV is full.

      - alert: HearthSlowFirstToken
        expr: |
          histogram_quantile(0.9, sum by (namespace, release, le) (rate(hearth_ttft_seconds_bucket[5m]))) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One turn in ten waits over {{ $value | humanizeDuration }} for its first token."
          description: Look at the hit rate first, and then at the prefill workers' backlog.

      - alert: HearthWorkersSilent
        expr: max by (namespace, release) (hearth_silent_workers) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} workers are registered and do not answer."
          description: "`hearth status` names them."

  - name: hearth-pool
    rules:
      # The second clause keeps a quiet cluster, whose few prompts are all new, from firing it.
      - alert: HearthLowHitRate
        expr: |
          sum by (namespace, release) (rate(hearth_cached_tokens_total[30m]))
            / sum by (namespace, release) (rate(hearth_prompt_tokens_total[30m])) < 0.5
          and sum by (namespace, release) (rate(hearth_prompt_tokens_total[30m])) > 1000
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of prompt tokens come from the cache."
          description: The causes of cache breaks say whether clients edit their prompts, or the pool is too small.

      - alert: HearthPoolTooSmall
        expr: |
          sum by (namespace, release) (rate(hearth_wanted_again_blocks_total{reason="capacity"}[30m]))
            / sum by (namespace, release) (rate(hearth_evicted_blocks_total{reason="capacity"}[30m])) > 0.25
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of evicted blocks are wanted again."
          description: Add NVMe or stores. `hearth evictions` gives the age at which blocks leave each tier.

      - alert: HearthDramBelowHbm
        expr: |
          hearth_tier_capacity_bytes{tier="dram"} <= ignoring (tier) hearth_tier_capacity_bytes{tier="hbm"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has less DRAM than HBM for KV."
          description: DRAM holds a copy of what is on the GPU, so it adds nothing to the cache. Raise it.

      - alert: HearthNvmeWritesFailing
        expr: increase(hearth_nvme_write_failures_total[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot write blocks to disk."
          description: The drive is full or failing. Run `hearth doctor` there.

      - alert: HearthHandOffsFailing
        expr: sum by (namespace, release) (increase(hearth_failed_hand_offs_total[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Decode workers keep computing prompts that prefill workers took on.
          description: Check that prefill workers stay up, and that workers reach each other's transfer ports.

      - alert: HearthDamagedBlocks
        expr: |
          sum by (namespace, release, instance) (increase(hearth_transfer_damaged_blocks_total[1h])) > 0
          or sum by (namespace, release, instance) (increase(hearth_evicted_blocks_total{reason="damaged"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} met blocks that failed their checksum."
          description: They were computed again, so replies are right. Suspect a drive, memory or a link.

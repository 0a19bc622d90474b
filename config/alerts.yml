# Prometheus alert rules for solocron's /metrics. docs/monitoring.md lists the metrics.
# They expect a scrape job named "solocron".
groups:
  - name: solocron
    rules:
      - alert: SolocronDown
        expr: up{job="solocron"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "solocron on {{ $labels.instance }} does not answer, so its jobs may not be running"

      - alert: SolocronUnhealthy
        expr: solocron_healthy == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "solocron on {{ $labels.instance }} cannot do all its work; see `solocron status`"

      - alert: SolocronTableRejected
        expr: solocron_table_errors > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "An edit on {{ $labels.instance }} is not in force; see `solocron check`"

      - alert: SolocronStoreDown
        expr: min by (instance) (solocron_store_up) == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "solocron on {{ $labels.instance }} cannot use its store; see `solocron status`"

      # Fires until the job succeeds, however rarely it runs, or until a worker has run for a minute.
      # A worker that crashes once is therefore back before `for` has passed.
      - alert: SolocronJobFailing
        expr: solocron_last_run_failed == 1 and solocron_enabled == 1
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job_name }} failed; see `solocron why {{ $labels.job_name }}`"

      # `for` lets a frequent job, whose slots were missed in a restart, run again first.
      - alert: SolocronJobBlocked
        expr: solocron_blocked == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.job_name }} has slots that did not run; see `solocron why {{ $labels.job_name }}`"

      - alert: SolocronPoolBacklog
        expr: solocron_waiting{reason="pool"} > 0
        for: 6h
        labels: { severity: warning }
        annotations:
          summary: "Runs on {{ $labels.instance }} have been waiting for a pool for 6 hours; see `solocron status`"

      # Most missed slots are counted at start-up, when increase() has no earlier sample. The second condition covers that.
      - alert: SolocronSlotsMissed
        expr: >
          increase(solocron_missed_total[30m]) > 0
          or (solocron_missed_total > 0 and on (instance) time() - solocron_start_time_seconds < 1800)
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job_name }} missed slots while the daemon or its machine was down"

      - alert: SolocronJobLeftPaused
        expr: solocron_paused == 1
        for: 1d
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job_name }} has been paused for a day; `solocron resume {{ $labels.job_name }}` ends that"

      # Copy this one for each important job, with its name and the longest acceptable time between successes.
      # `max` makes a success on any host of a fleet count, and `absent` catches a job that has never succeeded.
      # A new host that cannot ask its store knows of no success, which is left to SolocronStoreDown.
      # For a chain, name its last job. A worker never finishes, so watch `solocron_running` for it instead.
      - alert: SolocronBackupOverdue
        expr: >
          time() - max by (job_name) (solocron_last_success_timestamp_seconds{job_name="backup"}) > 26 * 3600
          or (absent(solocron_last_success_timestamp_seconds{job_name="backup"})
          unless on (job_name) max by (job_name) (solocron_store_up) == 0)
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.job_name }} has not succeeded in 26 hours"

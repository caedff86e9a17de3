rule_files: [../../deploy/prometheus/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'opentwine_shard_processes{shard="busy"}', values: 0x90}
      - {series: 'opentwine_shard_entitlements{shard="busy"}', values: 3x90}
      - {series: 'opentwine_shard_processes{shard="emptied"}', values: 0x90}
      - {series: 'opentwine_shard_entitlements{shard="emptied"}', values: 0x90}
      - {series: 'opentwine_workflow_task_failures_total{shard="busy"}', values: 7x40 8+1x50}
      - {series: opentwine_oldest_blocked_operation_age_seconds, values: 0+60x90}
    promql_expr_test:
      - expr: count by (alertname, shard) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="OpenTwineShardDown", shard="busy"}', value: 1}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 80m
        exp_samples:
          - {labels: '{alertname="OpenTwineShardDown"}', value: 1}
          - {labels: '{alertname="OpenTwineWorkflowTasksFail"}', value: 1}
          - {labels: '{alertname="OpenTwineOperationBlocked"}', value: 1}
  - interval: 1m
    input_series:
      - {series: opentwine_rollouts_failed, values: 0x10 1x30}
      - {series: opentwine_jobs_in_crash_loop, values: 1x2 0x7 2x30}
      - {series: opentwine_jobs_held, values: 0x10 1x30}
      - {series: opentwine_maintenances_blocked, values: 0x10 1x30}
      - {series: opentwine_backups_failing, values: 0x10 1x30}
      - {series: opentwine_notifications_waiting, values: 1x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 8m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="OpenTwineRolloutFailed"}', value: 1}
          - {labels: '{alertname="OpenTwineCrashLoop"}', value: 1}
          - {labels: '{alertname="OpenTwineJobHeld"}', value: 1}
          - {labels: '{alertname="OpenTwineMaintenanceBlocked"}', value: 1}
          - {labels: '{alertname="OpenTwineBackupFailing"}', value: 1}
          - {labels: '{alertname="OpenTwineNotificationsWaiting"}', value: 1}

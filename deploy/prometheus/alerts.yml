# Example alerts. Every server reports the whole region's figures, hence `max`.
groups:
  - name: opentwine
    rules:
      - alert: OpenTwineServerDown
        expr: up{job="opentwine"} == 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "The server {{ $labels.instance }} does not answer."}

      - alert: OpenTwineDatabaseDown
        expr: max by (job) (opentwine_database_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "No server reaches PostgreSQL. Tasks keep running, but nothing can change."}

      - alert: OpenTwineShardDown
        expr: >-
          max by (job, shard) (opentwine_shard_processes) == 0
          and max by (job, shard) (opentwine_shard_entitlements) > 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "No scheduler serves {{ $labels.shard }}. Start one, or move its entitlements."}

      - alert: OpenTwineWorkflowTasksFail
        expr: max by (job, shard) (increase(opentwine_workflow_task_failures_total[15m])) > 2
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "A workflow is stuck in {{ $labels.shard }}. The scheduler's log names it."}

      - alert: OpenTwineSchedulersBehind
        expr: max by (job) (opentwine_wake_delay_seconds) > 60
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Changes wait over a minute for a scheduler."}

      - alert: OpenTwineOperationBlocked
        expr: max by (job) (opentwine_oldest_blocked_operation_age_seconds) > 3600
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "An operation has waited over an hour. The overview page says why."}

      - alert: OpenTwineControllerFailing
        expr: max by (job) (opentwine_controllers_failing) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "A job waits for a controller that is silent or failing."}

      - alert: OpenTwineRolloutFailed
        expr: max by (job) (opentwine_rollouts_failed) > 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "The latest rollout of {{ $value }} job(s) has failed."}

      - alert: OpenTwineCrashLoop
        expr: max by (job) (opentwine_jobs_in_crash_loop) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} job(s) have a task that keeps crashing."}

      - alert: OpenTwineJobHeld
        expr: max by (job) (opentwine_jobs_held) > 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} job(s) have long made no progress. The overview page says why."}

      - alert: OpenTwineMaintenanceBlocked
        expr: max by (job) (opentwine_maintenances_blocked) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} maintenance(s) cannot go on. The overview page says why."}

      - alert: OpenTwineBackupFailing
        expr: max by (job) (opentwine_backups_failing) > 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} job(s) have a failed or overdue backup. See `tw volume list`."}

      - alert: OpenTwineNotificationsWaiting
        expr: max by (job) (opentwine_notifications_waiting) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Notifications are not getting through. See `tw notification destinations`."}

      - alert: OpenTwineFailoverBrake
        expr: max by (job) (opentwine_failover_brake) == 1
        labels: {severity: critical}
        annotations: {summary: "Many hosts fell silent together, and their tasks are not being replaced."}

      - alert: OpenTwineHostsLost
        expr: max by (job) (opentwine_hosts{state="lost"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} host(s) are lost."}

      - alert: OpenTwineServerErrors
        expr: sum by (job, instance) (rate(opentwine_http_responses_total{status="500"}[10m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} fails requests. Its log has the details."}

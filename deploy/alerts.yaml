# Prometheus alert rules. FeedlineDown expects the scrape job to be named feedline.
groups:
  - name: feedline
    rules:
      - alert: FeedlineDown
        expr: up{job="feedline"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The daemon does not answer. Read its log.
      - alert: FeedlineStalled
        expr: |
          feedline_trainer_wait_ratio > 0.9
          and ignoring (pipeline) increase(feedline_elements_delivered_total[5m]) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }} waits, and the daemon delivers nothing. Run `feedline top`."
      - alert: FeedlineTrainerStarved
        expr: avg_over_time(feedline_trainer_wait_ratio[5m]) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            A trainer waits for {{ $labels.pipeline }} {{ $value | humanizePercentage }} of its time.
            feedline_bottleneck names the operator.
      - alert: FeedlineWorkersDying
        expr: increase(feedline_worker_deaths_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: Workers keep dying. Look for a crashing function or a memory limit.
      - alert: FeedlineSkippingElements
        expr: increase(feedline_skipped_elements_total[15m]) > 100
        labels: {severity: warning}
        annotations:
          summary: ignore_errors skips many elements. The iterator's stats() lists them.
      - alert: FeedlineMemoryFull
        # A full budget is no fault while the trainers are fed.
        expr: |
          feedline_memory_used_bytes / feedline_memory_budget_bytes > 0.95
          and ignoring (pipeline) feedline_trainer_wait_ratio > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Shared memory is full and a trainer waits. Raise --memory, or keep fewer batches.

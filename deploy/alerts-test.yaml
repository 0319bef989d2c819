# promtool test rules deploy/alerts-test.yaml
# Each alert fires for the daemon that is ill or gone, and none for the one that is well and between epochs.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="feedline",instance="well"}', values: 1x30}
      - {series: 'feedline_trainer_wait_ratio{job="feedline",instance="well",pipeline="photos"}', values: 0.01x30}
      - {series: 'feedline_elements_delivered_total{job="feedline",instance="well"}', values: 0x30}
      - {series: 'feedline_worker_deaths_total{job="feedline",instance="well"}', values: 0x20 1x9}
      - {series: 'feedline_skipped_elements_total{job="feedline",instance="well"}', values: 0+1x30}
      - {series: 'feedline_memory_used_bytes{job="feedline",instance="well"}', values: 100x30}
      - {series: 'feedline_memory_budget_bytes{job="feedline",instance="well"}', values: 100x30}
      - {series: 'feedline_trainer_wait_ratio{job="feedline",instance="ill",pipeline="photos"}', values: 1x30}
      - {series: 'feedline_elements_delivered_total{job="feedline",instance="ill"}', values: 7x30}
      - {series: 'feedline_worker_deaths_total{job="feedline",instance="ill"}', values: 0+1x30}
      - {series: 'feedline_skipped_elements_total{job="feedline",instance="ill"}', values: 0+50x30}
      - {series: 'feedline_memory_used_bytes{job="feedline",instance="ill"}', values: 100x30}
      - {series: 'feedline_memory_budget_bytes{job="feedline",instance="ill"}', values: 100x30}
      - {series: 'up{job="feedline",instance="gone"}', values: 0x30}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="FeedlineDown",instance="gone"}', value: 1}
          - {labels: '{alertname="FeedlineStalled",instance="ill"}', value: 1}
          - {labels: '{alertname="FeedlineTrainerStarved",instance="ill"}', value: 1}
          - {labels: '{alertname="FeedlineWorkersDying",instance="ill"}', value: 1}
          - {labels: '{alertname="FeedlineSkippingElements",instance="ill"}', value: 1}
          - {labels: '{alertname="FeedlineMemoryFull",instance="ill"}', value: 1}

# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
tests:
  - name: each alert fires for its own fault
    interval: 1m
    input_series:
      - { series: 'up{job="evalsinks"}', values: 0x30 }
      - { series: evalsinks_ready, values: 0x30 }
      - { series: 'evalsinks_pending{sink="archive"}', values: 5x30 }
      - { series: 'evalsinks_delivered_total{sink="archive"}', values: 9x30 }
      - { series: 'evalsinks_backlog_bytes{sink="archive"}', values: 2000000000x30 }
      - { series: 'evalsinks_dead{sink="archive"}', values: 1x30 }
      - { series: 'evalsinks_refused_total{reason="busy"}', values: 0+60x30 }
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ value: 6 }]

  - name: a busy, healthy service raises none
    interval: 1m
    input_series:
      - { series: 'up{job="evalsinks"}', values: 1x30 }
      - { series: evalsinks_ready, values: 1x30 }
      - { series: 'evalsinks_pending{sink="archive"}', values: 5x30 }
      - { series: 'evalsinks_delivered_total{sink="archive"}', values: 0+100x30 }
      - { series: 'evalsinks_backlog_bytes{sink="archive"}', values: 60000x30 }
      - { series: 'evalsinks_dead{sink="archive"}', values: 0x30 }
      - { series: 'evalsinks_refused_total{reason="invalid"}', values: 0+60x30 }
    promql_expr_test:
      - expr: ALERTS
        eval_time: 30m
        exp_samples: []

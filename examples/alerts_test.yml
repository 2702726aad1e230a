rule_files: [alerts.yml]
evaluation_interval: 30s
tests:
  - name: a sound pool whose clients sometimes leave
    interval: 30s
    input_series:
      - {series: 'caddy_resilient_proxy_results_total{pool="p", result="served"}', values: 0+900x60}
      - {series: 'caddy_resilient_proxy_results_total{pool="p", result="left"}', values: 0+100x60}
      - {series: 'caddy_resilient_proxy_results_total{pool="p", result="failed"}', values: 0x60}
      - {series: 'caddy_resilient_proxy_requests_total{pool="p"}', values: 0+1000x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: []

  - name: a moment of failures
    interval: 30s
    input_series:
      - {series: 'caddy_resilient_proxy_results_total{pool="p", result="served"}', values: 0+1000x60}
      - {series: 'caddy_resilient_proxy_results_total{pool="p", result="failed"}', values: 0 0 500x58}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples: []

  - name: a canary that fails its 5%
    interval: 30s
    input_series:
      - {series: 'caddy_resilient_proxy_results_total{pool="p", result="served"}', values: 0+950x60}
      - {series: 'caddy_resilient_proxy_results_total{pool="p", result="failed"}', values: 0+50x60}
      - {series: 'caddy_resilient_proxy_upstream_state{pool="p", upstream="u", state="failing"}', values: 1x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="ClientsAreFailing"}', value: 1}
          - {labels: '{alertname="UpstreamOutOfService"}', value: 1}

  - name: one request in ten thousand, for long
    interval: 30s
    input_series:
      - {series: 'caddy_resilient_proxy_results_total{pool="p", result="served"}', values: 0+10000x60}
      - {series: 'caddy_resilient_proxy_results_total{pool="p", result="failed"}', values: 0+1x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="ClientsKeepFailing"}', value: 1}

  - name: a frozen upstream, with clients that give up
    interval: 30s
    input_series:
      - {series: 'caddy_resilient_proxy_results_total{pool="p", result="served"}', values: 0x60}
      - {series: 'caddy_resilient_proxy_results_total{pool="p", result="failed"}', values: 0+100x60}
      - {series: 'caddy_resilient_proxy_requests_total{pool="p"}', values: 0+100x60}
      - {series: 'caddy_resilient_proxy_upstream_state{pool="p", upstream="u", state="failing"}', values: 1x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples:
          - {labels: '{alertname="ClientsAreFailing"}', value: 1}
          - {labels: '{alertname="ClientsGetNoAnswer"}', value: 1}

  - name: a frozen upstream, with clients that wait
    interval: 30s
    input_series:
      - {series: 'caddy_resilient_proxy_results_total{pool="p", result="served"}', values: 0x60}
      - {series: 'caddy_resilient_proxy_results_total{pool="p", result="failed"}', values: 0x60}
      - {series: 'caddy_resilient_proxy_requests_total{pool="p"}', values: 0+100x60}
      - {series: 'caddy_resilient_proxy_upstream_state{pool="p", upstream="u", state="failing"}', values: 1x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="ClientsGetNoAnswer"}', value: 1}

  - name: a fault that retries hide
    interval: 30s
    input_series:
      - {series: 'caddy_resilient_proxy_results_total{pool="p", result="served"}', values: 0+700x60}
      - {series: 'caddy_resilient_proxy_results_total{pool="p", result="rescued"}', values: 0+300x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="ClientsAreBeingRescued"}', value: 1}

  - name: no upstream, and no traffic
    interval: 30s
    input_series:
      - {series: 'caddy_resilient_proxy_ready{pool="p"}', values: 0x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="PoolCannotServe"}', value: 1}

  - name: checks that are broken
    interval: 30s
    input_series:
      - {series: 'caddy_resilient_proxy_failing_open{pool="p"}', values: 1x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="PoolFailingOpen"}', value: 1}

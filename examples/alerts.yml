# Prometheus rules. Check a change with: promtool test rules alerts_test.yml
groups:
  - name: resilient_proxy_clients
    rules:
      - alert: ClientsAreFailing
        expr: >
          sum by (pool) (rate(caddy_resilient_proxy_results_total{result="failed"}[2m]))
          > 0.01 * sum by (pool) (rate(caddy_resilient_proxy_results_total[2m]))
        for: 3m
        labels: {severity: page}
      # Too small a share, or too little traffic, for the rule above.
      - alert: ClientsKeepFailing
        expr: sum by (pool) (rate(caddy_resilient_proxy_results_total{result="failed"}[10m])) > 0
        for: 20m
        labels: {severity: ticket}
      # Clients that never give up are not counted until they do.
      - alert: ClientsGetNoAnswer
        expr: >
          sum by (pool) (rate(caddy_resilient_proxy_requests_total[2m])) > 0
          and sum by (pool) (rate(caddy_resilient_proxy_results_total{result=~"served|rescued"}[2m])) == 0
          and sum by (pool) (caddy_resilient_proxy_upstream_state{state=~"failing|ejected"}) > 0
        for: 1m
        labels: {severity: page}
      - alert: PoolCannotServe
        expr: caddy_resilient_proxy_ready == 0
        for: 1m
        labels: {severity: page}

  - name: resilient_proxy_causes
    rules:
      - alert: ClientsAreBeingRescued
        expr: >
          sum by (pool) (rate(caddy_resilient_proxy_results_total{result="rescued"}[5m]))
          > 0.05 * sum by (pool) (rate(caddy_resilient_proxy_results_total[5m]))
        for: 10m
        labels: {severity: ticket}
      - alert: UpstreamOutOfService
        expr: sum by (pool, upstream) (caddy_resilient_proxy_upstream_state{state=~"failing|unhealthy|ejected"}) > 0
        for: 5m
        labels: {severity: ticket}
      - alert: PoolFailingOpen
        expr: caddy_resilient_proxy_failing_open == 1
        for: 2m
        labels: {severity: ticket}

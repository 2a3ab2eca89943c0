groups:
  - name: kuryr
    rules:
      - alert: KuryrServiceDown
        expr: |
          label_replace(absent(up{job="kuryr", component="watcher"} == 1), "component", "watcher", "", "")
          or label_replace(absent(up{job="kuryr", component="ipam-port"} == 1), "component", "ipam-port", "", "")
          or label_replace(absent(up{job="kuryr", component="lb"} == 1), "component", "lb", "", "")
          or label_replace(absent(up{job="kuryr", component="policy"} == 1), "component", "policy", "", "")
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "No replica of {{ $labels.component }} answers. Run `kuryr doctor`."
      - alert: KuryrAgentDown
        expr: max by (node) (up{job="kuryr", component="agent"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No pod can start or stop on {{ $labels.node }}. Run `kuryr doctor`."
      - alert: KuryrPodsWait
        # A busy cluster always has a pod that waits, so few must be getting their ports too.
        expr: sum(kuryr_waiting_pods) > (sum(increase(kuryr_port_assignments_total[5m])) or vector(0))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} pods wait for a port. Run `kuryr status`."
      - alert: KuryrPluggingFails
        expr: |
          sum by (node) (rate(kuryr_cni_request_duration_seconds_count{error="True"}[10m]))
          / sum by (node) (rate(kuryr_cni_request_duration_seconds_count[10m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "CNI calls fail on {{ $labels.node }}. See its pods' Events."
      - alert: KuryrCloudFails
        expr: |
          sum by (service) (rate(kuryr_cloud_requests_total{status=~"401|429|5..|timeout|error"}[10m]))
          / sum by (service) (rate(kuryr_cloud_requests_total[10m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Calls to {{ $labels.service }} fail. Pods start while the pools last."
      - alert: KuryrQuotaLow
        # -1 is unlimited.
        expr: min by (resource) (kuryr_quota_free_count >= 0) < 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The quota of {{ $labels.resource }} has {{ $value }} left. Run `kuryr doctor`."
      - alert: KuryrSubnetNearlyFull
        expr: min by (subnet_name) (kuryr_port_quota_per_subnet) < 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.subnet_name }} has {{ $value }} free addresses."
      - alert: KuryrCriticalLoadBalancerDown
        expr: |
          max by (lb_name) (kuryr_critical_lb_state{kuryr_critical_lb_state="ACTIVE"}) == 0
          or sum by (lb_name) (kuryr_critical_lb_members_count) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Not ACTIVE, or without members. Run `kuryr describe service {{ $labels.lb_name }}`."
      - alert: KuryrLoadBalancerStuck
        expr: sum(increase(kuryr_load_balancer_readiness_total[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Octavia keeps a load balancer PENDING. Look for the Event KuryrLoadBalancerStuck."
      - alert: KuryrDeletionWithheld
        expr: max by (component) (kuryr_orphans_withheld) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.component }} asks before it deletes {{ $value }} orphans. Run `kuryr audit`."

# `promtool test rules` runs these. Each case has series that must fire, beside ones that must not.
rule_files: [../deploy/kustomize/components/monitoring/alerts.yaml]
tests:
  - name: a service with no pod, or no pod that answers
    interval: 1m
    input_series:
      - {series: 'up{job="kuryr", component="watcher", node="a"}', values: 1x9}
      - {series: 'up{job="kuryr", component="watcher", node="b"}', values: 0+0x9}
      - {series: 'up{job="kuryr", component="ipam-port"}', values: 1x9}
      - {series: 'up{job="kuryr", component="lb"}', values: 0+0x9}
      - {series: 'up{job="kuryr", component="agent", node="a"}', values: 1x9}
      - {series: 'up{job="kuryr", component="agent", node="b"}', values: 0+0x9}
    alert_rule_test:
      - {alertname: KuryrServiceDown, eval_time: 2m}
      - alertname: KuryrServiceDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, component: lb}
            exp_annotations: {summary: "No replica of lb answers. Run `kuryr doctor`."}
          - exp_labels: {severity: critical, component: policy}
            exp_annotations: {summary: "No replica of policy answers. Run `kuryr doctor`."}
      - alertname: KuryrAgentDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, node: b}
            exp_annotations: {summary: "No pod can start or stop on b. Run `kuryr doctor`."}
  - name: pods that wait while others are served, and then while none is
    interval: 1m
    input_series:
      - {series: 'kuryr_waiting_pods', values: 3x30}
      - {series: 'kuryr_port_assignments_total{start="warm"}', values: 0+20x10 200x20}
    alert_rule_test:
      - {alertname: KuryrPodsWait, eval_time: 10m}
      - alertname: KuryrPodsWait
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "3 pods wait for a port. Run `kuryr status`."}
  - name: failing calls
    interval: 1m
    input_series:
      - {series: 'kuryr_cni_request_duration_seconds_count{node="a", error="True"}', values: 0+1x20}
      - {series: 'kuryr_cni_request_duration_seconds_count{node="a", error="False"}', values: 0+9x20}
      - {series: 'kuryr_cni_request_duration_seconds_count{node="b", error="True"}', values: 0+1x20}
      - {series: 'kuryr_cloud_requests_total{service="Neutron", status="404"}', values: 0+9x20}
      - {series: 'kuryr_cloud_requests_total{service="Octavia", status="timeout"}', values: 0+1x20}
    alert_rule_test:
      - alertname: KuryrPluggingFails
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, node: b}
            exp_annotations: {summary: "CNI calls fail on b. See its pods' Events."}
      - alertname: KuryrCloudFails
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, service: Octavia}
            exp_annotations: {summary: "Calls to Octavia fail. Pods start while the pools last."}
  - name: room
    interval: 1m
    input_series:
      - {series: 'kuryr_quota_free_count{resource="ports"}', values: 2x20}
      - {series: 'kuryr_quota_free_count{resource="subnets"}', values: -1+0x20}
      - {series: 'kuryr_port_quota_per_subnet{subnet_name="shop"}', values: 0+0x20}
      - {series: 'kuryr_port_quota_per_subnet{subnet_name="bank"}', values: 200x20}
    alert_rule_test:
      - alertname: KuryrQuotaLow
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, resource: ports}
            exp_annotations: {summary: "The quota of ports has 2 left. Run `kuryr doctor`."}
      - alertname: KuryrSubnetNearlyFull
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, subnet_name: shop}
            exp_annotations: {summary: "shop has 0 free addresses."}
  - name: load balancers
    interval: 1m
    input_series:
      - {series: 'kuryr_critical_lb_state{lb_name="default/kubernetes", kuryr_critical_lb_state="ACTIVE"}', values: 1x10 0+0x10}
      - {series: 'kuryr_critical_lb_state{lb_name="default/kubernetes", kuryr_critical_lb_state="ERROR"}', values: 0+0x10 1x10}
      - {series: 'kuryr_critical_lb_members_count{lb_name="kube-system/kube-dns"}', values: 0+0x10 2x10}
      - {series: 'kuryr_load_balancer_readiness_total', values: 0+0x10 1x10}
    alert_rule_test:
      - alertname: KuryrCriticalLoadBalancerDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, lb_name: kube-system/kube-dns}
            exp_annotations: {summary: "Not ACTIVE, or without members. Run `kuryr describe service kube-system/kube-dns`."}
      - alertname: KuryrCriticalLoadBalancerDown
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: critical, lb_name: default/kubernetes}
            exp_annotations: {summary: "Not ACTIVE, or without members. Run `kuryr describe service default/kubernetes`."}
      - {alertname: KuryrLoadBalancerStuck, eval_time: 8m}
      - alertname: KuryrLoadBalancerStuck
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Octavia keeps a load balancer PENDING. Look for the Event KuryrLoadBalancerStuck."}
  - name: orphans
    interval: 1m
    input_series:
      - {series: 'kuryr_orphans_withheld{component="lb"}', values: 0+0x2}
      - {series: 'kuryr_orphans_withheld{component="ipam-port"}', values: 300x2}
    alert_rule_test:
      - alertname: KuryrDeletionWithheld
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, component: ipam-port}
            exp_annotations: {summary: "ipam-port asks before it deletes 300 orphans. Run `kuryr audit`."}

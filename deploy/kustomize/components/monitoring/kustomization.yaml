# For your own Prometheus and Grafana to mount. Grafana's sidecar finds the dashboard by its label.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: kuryr-prometheus
    namespace: kube-system
    files: [scrape.yaml, alerts.yaml]
    options: {disableNameSuffixHash: true}
  - name: kuryr-dashboard
    namespace: kube-system
    files: [kuryr.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}

# Prometheus needs `list` and `watch` on the pods of kube-system.
scrape_configs:
  - job_name: kuryr
    kubernetes_sd_configs:
      - role: pod
        namespaces: {names: [kube-system]}
        selectors: [{role: pod, label: app.kubernetes.io/name=kuryr}]
    relabel_configs:
      - {action: drop, source_labels: [__meta_kubernetes_pod_container_init], regex: "true"}
      - source_labels: [__meta_kubernetes_pod_ip, __meta_kubernetes_pod_annotation_prometheus_io_port]
        regex: ([^:]+);(\d+)
        replacement: $1:$2
        target_label: __address__
      - source_labels: [__meta_kubernetes_pod_ip, __meta_kubernetes_pod_annotation_prometheus_io_port]
        regex: (.*:.*);(\d+)
        replacement: "[$1]:$2"
        target_label: __address__
      - {source_labels: [__meta_kubernetes_pod_label_app_kubernetes_io_component], target_label: component}
      - {source_labels: [__meta_kubernetes_pod_node_name], target_label: node}

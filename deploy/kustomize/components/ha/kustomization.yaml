# Two replicas of each control service, kept apart, of which a drain takes one at a time.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - budgets.yaml
replicas:
  - {name: kuryr-watcher, count: 2}
  - {name: kuryr-ipam-port, count: 2}
  - {name: kuryr-lb, count: 2}
  - {name: kuryr-policy, count: 2}
patches:
  - target: {kind: Deployment, labelSelector: app.kubernetes.io/name=kuryr}
    patch: |
      # The other replica serves meanwhile, and the new pod finds a node even where old ones keep it off theirs.
      - {op: replace, path: /spec/strategy/rollingUpdate/maxUnavailable, value: 1}
      # With one node left, the second replica waits for another.
      - {op: add, path: /spec/template/spec/topologySpreadConstraints/0/minDomains, value: 2}
      - op: add
        path: /spec/template/spec/affinity/podAntiAffinity
        value:
          preferredDuringSchedulingIgnoredDuringExecution:
            - {weight: 100, podAffinityTerm: {topologyKey: topology.kubernetes.io/zone}}
      # Each service's own selector. Here, Kubernetes 1.30 would drop matchLabelKeys.
      - op: copy
        from: /spec/selector
        path: /spec/template/spec/affinity/podAntiAffinity/preferredDuringSchedulingIgnoredDuringExecution/0/podAffinityTerm/labelSelector

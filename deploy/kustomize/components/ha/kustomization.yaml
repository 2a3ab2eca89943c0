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
      # The other replica serves meanwhile, so two nodes are enough for a rollout.
      - {op: replace, path: /spec/strategy/rollingUpdate/maxUnavailable, value: 1}
      - op: add
        path: /spec/template/spec/affinity/podAntiAffinity
        value:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: kubernetes.io/hostname}
          preferredDuringSchedulingIgnoredDuringExecution:
            - {weight: 100, podAffinityTerm: {topologyKey: topology.kubernetes.io/zone}}
      # Each service's own selector. Here, Kubernetes 1.30 would drop matchLabelKeys.
      - op: copy
        from: /spec/selector
        path: /spec/template/spec/affinity/podAntiAffinity/preferredDuringSchedulingIgnoredDuringExecution/0/podAffinityTerm/labelSelector
      - op: copy
        from: /spec/selector
        path: /spec/template/spec/affinity/podAntiAffinity/requiredDuringSchedulingIgnoredDuringExecution/0/labelSelector

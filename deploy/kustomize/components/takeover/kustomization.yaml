# For as long as some nodes have the original's daemon. docs/migration.md gives the steps.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - original-controller.yaml
patches:
  # To take the original's finalizer off.
  - target: {kind: ClusterRole, name: kuryr-policy}
    patch: |
      - op: add
        path: /rules/-
        value: {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [patch]}
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: kuryr-cni-ds
        namespace: kube-system
      spec:
        template:
          spec:
            initContainers:
              - name: install-cni
                args: [install-cni, "--after=127.0.0.1:5036"]
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: kuryr-ipam-port
        namespace: kube-system
      spec:
        template:
          spec:
            # The original's controller has the same ports, and on its node ipam-port restarts until that has gone.
            affinity:
              podAntiAffinity:
                preferredDuringSchedulingIgnoredDuringExecution:
                  - weight: 100
                    podAffinityTerm:
                      topologyKey: kubernetes.io/hostname
                      labelSelector: {matchLabels: {name: kuryr-controller}}
            containers:
              - name: ipam-port
                env:
                  - {name: OS_KUBERNETES__KURYRPORT_DELAY, value: "0"}

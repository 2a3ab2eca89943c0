# For RKE2 with `cni: none`, which uses the usual folders for CNI plugins.
# Unless api_root is set, Kuryr calls the load balancer that each node has for the API servers.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment|DaemonSet, labelSelector: app.kubernetes.io/name=kuryr}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: K8S_API, value: "https://127.0.0.1:6443"}
  # Rancher gives this to a server that runs no workloads.
  - target: {kind: Deployment, labelSelector: app.kubernetes.io/name=kuryr}
    patch: |
      - op: add
        path: /spec/template/spec/tolerations/-
        value: {key: node-role.kubernetes.io/etcd, operator: Exists, effect: NoExecute}

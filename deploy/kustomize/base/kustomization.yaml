# An overlay adds the ConfigMap kuryr-config, the Secret kuryr-credentials and the image's location.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - crds.yaml
  - namespace.yaml
  - guard.yaml
  - gate.yaml
  - projects.yaml
  - service-status.yaml
  - identities.yaml
  - watcher-rbac.yaml
  - watcher.yaml
  - ipam-port-rbac.yaml
  - ipam-port.yaml
  - lb-rbac.yaml
  - lb.yaml
  - policy-rbac.yaml
  - policy.yaml
  - agent-rbac.yaml
  - agent.yaml
labels:
  - pairs:
      app.kubernetes.io/name: kuryr
    includeSelectors: true

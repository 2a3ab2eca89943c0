# The IngressClass, and the rights that the handlers ingresslb and ocproute need. They include reading Secrets.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - class.yaml
  - rbac.yaml

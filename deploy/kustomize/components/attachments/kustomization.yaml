# The NetworkAttachmentDefinition CRD, for extra interfaces. Leave it out if Multus or another plugin installs it.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - crd.yaml

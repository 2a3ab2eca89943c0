# OpenShift's Route as a CRD, for a cluster that is not OpenShift. It checks nothing, and fills in no host.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - crd.yaml

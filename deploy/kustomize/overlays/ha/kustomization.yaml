# flat, with two replicas of each control service. Point `resources` at your own overlay.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../flat
components:
  - ../../components/ha

# Whoever may write a namespace's NetworkPolicies by Kubernetes' own roles may write its KuryrIdentities.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuryr-identities-edit
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [openstack.org]
    resources: [kuryridentities]
    verbs: [create, update, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuryr-identities-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [openstack.org]
    resources: [kuryridentities]
    verbs: [get, list, watch]

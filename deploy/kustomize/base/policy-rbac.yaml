apiVersion: v1
kind: ServiceAccount
metadata:
  name: kuryr-policy
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuryr-policy
rules:
  - apiGroups: [""]
    resources: [namespaces, nodes, pods, services]
    verbs: [get, list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, list, watch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies/status]
    verbs: [patch]
  # To patch its finalizer.
  - apiGroups: [openstack.org]
    resources: [kuryridentities]
    verbs: [get, list, watch, patch]
  - apiGroups: [openstack.org]
    resources: [kuryridentities/status]
    verbs: [patch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [openstack.org]
    resources: [kuryrnodes, kuryrloadbalancers, kuryrrouters]
    verbs: [list, watch]
  - apiGroups: [openstack.org]
    resources: [kuryrgroupsets]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [openstack.org]
    resources: [kuryrnetworkpolicies]
    verbs: [get, create, patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kuryr-policy
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kuryr-policy}
subjects:
  - {kind: ServiceAccount, name: kuryr-policy, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kuryr-policy
  namespace: kuryr-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update, delete]
  # The decoy that shows whether the original's controller runs.
  - apiGroups: [openstack.org]
    resources: [kuryrports]
    verbs: [get, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kuryr-policy
  namespace: kuryr-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kuryr-policy}
subjects:
  - {kind: ServiceAccount, name: kuryr-policy, namespace: kube-system}

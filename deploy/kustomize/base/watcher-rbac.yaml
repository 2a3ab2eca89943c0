apiVersion: v1
kind: ServiceAccount
metadata:
  name: kuryr-watcher
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuryr-watcher
rules:
  - apiGroups: [""]
    resources: [pods, nodes, namespaces, services]
    verbs: [get, list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [get, list, watch]
  - apiGroups: [openstack.org]
    resources: [kuryrnodes, kuryrports, kuryrnetworks, kuryrloadbalancers, kuryrgroupsets, kuryrrouters]
    verbs: [get, list, watch]
  - apiGroups: [openstack.org]
    resources: [kuryridentities]
    verbs: [get, list, watch]
  - apiGroups: [apps]
    resources: [statefulsets]
    verbs: [get, list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, list, watch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies]
    verbs: [get, list, watch]
  - apiGroups: [machine.openshift.io]
    resources: [machines]
    verbs: [get, list, watch]
  - apiGroups: [k8s.cni.cncf.io]
    resources: [network-attachment-definitions]
    verbs: [get, list, watch]
  # To open a readiness gate that has waited too long, and to say so.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # To check who subscribes, and what they may read.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kuryr-watcher
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kuryr-watcher}
subjects:
  - {kind: ServiceAccount, name: kuryr-watcher, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kuryr-watcher
  namespace: kuryr-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kuryr-watcher
  namespace: kuryr-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kuryr-watcher}
subjects:
  - {kind: ServiceAccount, name: kuryr-watcher, namespace: kube-system}

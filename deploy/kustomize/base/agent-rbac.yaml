apiVersion: v1
kind: ServiceAccount
metadata:
  name: kuryr-agent
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuryr-agent
rules:
  # The API server has no such subresource. The watcher asks for it before it streams a node to its agent.
  - apiGroups: [openstack.org]
    resources: [kuryrnodes/stream]
    verbs: [get]
  # For the Service proxy, as kube-proxy may. They come from the watcher, which checks these rights.
  - apiGroups: [""]
    resources: [services]
    verbs: [watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kuryr-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kuryr-agent}
subjects:
  - {kind: ServiceAccount, name: kuryr-agent, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kuryr-agent
  namespace: kuryr-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kuryr-agent
  namespace: kuryr-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kuryr-agent}
subjects:
  - {kind: ServiceAccount, name: kuryr-agent, namespace: kube-system}

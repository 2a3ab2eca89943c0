apiVersion: v1
kind: ServiceAccount
metadata:
  name: kuryr-ipam-port
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuryr-ipam-port
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  # For the finalizer and annotations. No write through the status can change what a pod runs.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [nodes, namespaces]
    verbs: [get, list, watch]
  - apiGroups: [openstack.org]
    resources: [kuryrnodes, kuryrports, kuryrnetworks]
    verbs: [get, list, watch, create, update, patch, delete]
  # A freed port is not reused while a load balancer or a rule names its address.
  - apiGroups: [openstack.org]
    resources: [kuryrloadbalancers, kuryrrouters, kuryrgroupsets]
    verbs: [list, watch]
  # Nor, for a while, as long as it is a Service's backend.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [statefulsets]
    verbs: [get, list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [openstack.org]
    resources: [kuryridentities]
    verbs: [list, watch]
  - apiGroups: [machine.openshift.io]
    resources: [machines]
    verbs: [list, watch]
  - apiGroups: [k8s.cni.cncf.io]
    resources: [network-attachment-definitions]
    verbs: [list, watch]
  # Pods' floating IPs count against services.loadbalancers.
  - apiGroups: [""]
    resources: [resourcequotas]
    verbs: [list]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kuryr-ipam-port
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kuryr-ipam-port}
subjects:
  - {kind: ServiceAccount, name: kuryr-ipam-port, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kuryr-ipam-port
  namespace: kuryr-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kuryr-ipam-port
  namespace: kuryr-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kuryr-ipam-port}
subjects:
  - {kind: ServiceAccount, name: kuryr-ipam-port, namespace: kube-system}

apiVersion: v1
kind: ServiceAccount
metadata:
  name: kuryr-lb
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuryr-lb
rules:
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [services/status]
    verbs: [patch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  # To put a readiness gate on the backends of floating IPs, and to open it.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [kuryr-readiness-gate]
    verbs: [get, update]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, watch]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  # To know whose each address in an EndpointSlice is.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [watch]
  - apiGroups: [openstack.org]
    resources: [kuryrnodes]
    verbs: [watch]
  # To check that Neutron assigns no address from the cluster IP range.
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list]
  - apiGroups: [openstack.org]
    resources: [kuryrloadbalancers, kuryrrouters]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [openstack.org]
    resources: [kuryrgroupsets]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch]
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
  name: kuryr-lb
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kuryr-lb}
subjects:
  - {kind: ServiceAccount, name: kuryr-lb, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kuryr-lb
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
  name: kuryr-lb
  namespace: kuryr-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kuryr-lb}
subjects:
  - {kind: ServiceAccount, name: kuryr-lb, namespace: kube-system}

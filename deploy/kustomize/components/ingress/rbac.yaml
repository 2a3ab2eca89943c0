apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuryr-watcher-ingress
rules:
  - apiGroups: [networking.k8s.io]
    resources: [ingresses, ingressclasses]
    verbs: [get, list, watch]
  - apiGroups: [route.openshift.io]
    resources: [routes]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kuryr-watcher-ingress
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kuryr-watcher-ingress}
subjects:
  - {kind: ServiceAccount, name: kuryr-watcher, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuryr-lb-ingress
rules:
  - apiGroups: [networking.k8s.io]
    resources: [ingresses, ingressclasses]
    verbs: [get, list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [ingresses/status]
    verbs: [patch]
  - apiGroups: [route.openshift.io]
    resources: [routes]
    verbs: [get, list, watch]
  - apiGroups: [route.openshift.io]
    resources: [routes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kuryr-lb-ingress
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kuryr-lb-ingress}
subjects:
  - {kind: ServiceAccount, name: kuryr-lb, namespace: kube-system}

# No replica is ready while its cloud is down, and that must not block a drain.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kuryr-watcher
  namespace: kube-system
  labels: {app.kubernetes.io/name: kuryr}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: kuryr, app.kubernetes.io/component: watcher}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kuryr-ipam-port
  namespace: kube-system
  labels: {app.kubernetes.io/name: kuryr}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: kuryr, app.kubernetes.io/component: ipam-port}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kuryr-lb
  namespace: kube-system
  labels: {app.kubernetes.io/name: kuryr}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: kuryr, app.kubernetes.io/component: lb}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kuryr-policy
  namespace: kube-system
  labels: {app.kubernetes.io/name: kuryr}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: kuryr, app.kubernetes.io/component: policy}

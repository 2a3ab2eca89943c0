# Replaces the original's Deployment with one that runs nothing.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kuryr-controller
  namespace: kube-system
  labels:
    app.kubernetes.io/component: original
spec:
  replicas: 0
  selector:
    matchLabels: {name: kuryr-controller}
  template:
    metadata:
      labels: {name: kuryr-controller}
    spec:
      containers:
        - {name: controller, image: kuryr, args: [--version]}

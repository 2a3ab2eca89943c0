# What integration/demo rolls out. It is an ordinary Deployment, with nothing for Kuryr.
apiVersion: apps/v1
kind: Deployment
metadata: {name: shop}
spec:
  replicas: 10
  selector:
    matchLabels: {app: shop}
  template:
    metadata:
      labels: {app: shop}
    spec:
      # With the client: in the lab, making a link can cost a packet that is on its way between two workers.
      nodeName: node1
      containers:
        - name: shop
          image: lab.test/busybox:1
          command: [sh, -c, "trap 'exit 0' TERM; hostname >/www/index.html; httpd -p 8080 -h /www; sleep inf & wait"]
          readinessProbe:
            tcpSocket: {port: 8080}
            periodSeconds: 1
          lifecycle:
            preStop:
              sleep: {seconds: 2}
---
apiVersion: v1
kind: Service
metadata: {name: shop}
spec:
  selector: {app: shop}
  ports: [{port: 80, targetPort: 8080}]
---
# Only for the VM's rule.
apiVersion: openstack.org/v1
kind: KuryrIdentity
metadata: {name: shop}
spec:
  podSelector:
    matchLabels: {app: shop}

apiVersion: networking.k8s.io/v1
kind: IngressClass
metadata:
  name: kuryr
spec:
  controller: openstack.org/kuryr

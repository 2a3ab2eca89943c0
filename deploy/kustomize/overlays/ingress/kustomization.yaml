# flat, with Ingresses and Routes. Copy both folders, point `resources` at your copy of flat, and fill in this
# folder's kuryr.conf.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../flat
components:
  - ../../components/ingress
  # Leave this out on OpenShift, and without the handler ocproute.
  - ../../components/routes-api
configMapGenerator:
  - name: kuryr-config
    namespace: kube-system
    behavior: replace
    files: [kuryr.conf]

# For nodes that are VMs, each with a trunk. An account with the roles member and load-balancer_member is enough.
# The image, the replicas and the credentials come from flat: copy both folders, point `resources` at your copy of
# flat, and fill in this folder's kuryr.conf.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../flat
components:
  - ../../components/attachments
configMapGenerator:
  - name: kuryr-config
    namespace: kube-system
    behavior: replace
    files: [kuryr.conf]

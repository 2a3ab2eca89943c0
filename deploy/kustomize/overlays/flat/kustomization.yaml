# Every pod on one subnet. Copy this folder, name your image, and fill in the two .conf files.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
# components:
#   - ../../components/ha
#   - ../../components/monitoring
#   - ../../components/portmap
#   - ../../components/host-proc
images:
  - name: kuryr
    newName: registry.example/kuryr
    newTag: 0.1.0
# The name ends in a hash of the content, so a change restarts the services.
configMapGenerator:
  - name: kuryr-config
    namespace: kube-system
    files: [kuryr.conf]
# The name is fixed, since ipam-port and lb reload credentials while they run.
secretGenerator:
  - name: kuryr-credentials
    namespace: kube-system
    files: [credentials.conf]
    options:
      disableNameSuffixHash: true

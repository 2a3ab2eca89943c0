# Takes over from the original. Copy this folder, name your image, and put the original's kuryr.conf here.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
components:
  - ../../components/takeover
images:
  - name: kuryr
    newName: registry.example/kuryr
    newTag: 0.1.0
configMapGenerator:
  - name: kuryr-config
    namespace: kube-system
    files: [kuryr.conf]
secretGenerator:
  - name: kuryr-credentials
    namespace: kube-system
    files: [credentials.conf]
    options:
      disableNameSuffixHash: true

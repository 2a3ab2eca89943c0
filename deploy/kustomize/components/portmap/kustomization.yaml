# Serves hostPort to the node itself where the agent does not, as when Services are left to kube-proxy.
# Each node needs the portmap plugin in /opt/cni/bin, and a route to its pods.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: kuryr-conflist
    namespace: kube-system
    files: [10-kuryr.conflist]
patches:
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: kuryr-cni-ds
        namespace: kube-system
      spec:
        template:
          spec:
            initContainers:
              - name: install-cni
                args: [install-cni, --conf=/etc/kuryr/10-kuryr.conflist]
                volumeMounts:
                  - {name: conflist, mountPath: /etc/kuryr, readOnly: true}
            volumes:
              - name: conflist
                configMap: {name: kuryr-conflist}

# For OKD and OpenShift, whose runtime calls Multus, which finds the pod network in a folder of its own.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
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
                volumeMounts:
                  - {name: multus-conf, mountPath: /etc/cni/net.d}
            volumes:
              - name: cni-bin
                hostPath: {path: /var/lib/cni/bin}
              - name: cni-conf
                hostPath: {path: /etc/kubernetes/cni/net.d}
              - name: multus-conf
                hostPath: {path: /var/run/multus/cni/net.d, type: DirectoryOrCreate}

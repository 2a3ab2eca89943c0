# The folders that the agent shares with DPDK pods. The paths follow [vhostuser] and [nested_dpdk].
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
            containers:
              - name: agent
                volumeMounts:
                  - {name: vhostuser, mountPath: /var/cni/vhostuser, mountPropagation: Bidirectional}
                  - {name: pci-address, mountPath: /var/pci_address}
                  - {name: openvswitch, mountPath: /var/run/openvswitch}
            volumes:
              - name: vhostuser
                hostPath: {path: /var/cni/vhostuser, type: DirectoryOrCreate}
              - name: pci-address
                hostPath: {path: /var/pci_address, type: DirectoryOrCreate}

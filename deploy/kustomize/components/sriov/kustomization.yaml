# Lets the agent ask kubelet which virtual functions a pod has. The path follows [sriov] kubelet_root_dir.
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
                  - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources}
            volumes:
              - name: pod-resources
                hostPath: {path: /var/lib/kubelet/pod-resources, type: DirectoryOrCreate}

# For runtimes that name a pod's network namespace as /proc/PID/ns/net, such as cri-dockerd.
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
                env:
                  - {name: OS_CNI_DAEMON__DOCKER_MODE, value: "true"}
                  - {name: OS_CNI_DAEMON__NETNS_PROC_DIR, value: /host_proc}
                volumeMounts:
                  - {name: proc, mountPath: /host_proc, readOnly: true}
            volumes:
              - name: proc
                hostPath: {path: /proc, type: Directory}

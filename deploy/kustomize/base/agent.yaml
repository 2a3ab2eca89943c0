apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kuryr-cni-ds
  namespace: kube-system
  labels:
    app.kubernetes.io/component: agent
spec:
  updateStrategy:
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/component: agent
  template:
    metadata:
      labels:
        app.kubernetes.io/component: agent
      annotations:
        prometheus.io/port: "9655"
        kubectl.kubernetes.io/default-container: agent
    spec:
      serviceAccountName: kuryr-agent
      priorityClassName: system-node-critical
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      # No pod starts on the node until the next agent runs, and a killed agent loses nothing.
      terminationGracePeriodSeconds: 5
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      initContainers:
        - name: install-cni
          image: kuryr
          imagePullPolicy: IfNotPresent
          args: [install-cni]
          resources:
            requests: {cpu: 10m, memory: 16Mi}
            limits: {memory: 128Mi}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            # Some installers leave /opt/cni/bin to another user.
            capabilities: {drop: [ALL], add: [DAC_OVERRIDE]}
            readOnlyRootFilesystem: true
            seLinuxOptions: {type: spc_t} # a hostPath keeps the host's labels
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: cni-bin, mountPath: /opt/cni/bin}
            - {name: cni-conf, mountPath: /etc/cni/net.d}
      containers:
        - name: agent
          image: kuryr
          imagePullPolicy: IfNotPresent
          args:
            - agent
            - --config-file=/etc/kuryr/kuryr.conf
          env:
            - {name: KURYR_STARTED_FILE, value: /dev/shm/kuryr-started}
            - {name: OS_KUBERNETES__LEASE_NAMESPACE, value: kuryr-system}
            - {name: OS_WATCHER__TOKEN_FILE, value: /run/secrets/kuryr-watcher/token}
            - name: KUBERNETES_NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          # It declares no ports, so that its successor can wait beside it. That is probed at the same ones.
          startupProbe:
            exec: {command: [kuryr, local, started]}
            periodSeconds: 1
            timeoutSeconds: 15
            failureThreshold: 1000000
          readinessProbe:
            httpGet: {path: /ready, port: 8090}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 5
          livenessProbe:
            httpGet: {path: /alive, port: 8090}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            # The kernel's tables of Services and connections count here.
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 512Mi}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            privileged: true # Bidirectional mounts need it
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: config, mountPath: /etc/kuryr, readOnly: true}
            # The namespace of parked ports and the eBPF maps are mounted here, and must outlive the container.
            - {name: socket, mountPath: /run/kuryr/agent, mountPropagation: Bidirectional}
            - {name: netns, mountPath: /run/netns, mountPropagation: HostToContainer}
            - {name: openvswitch, mountPath: /run/openvswitch}
            - {name: state, mountPath: /var/lib/kuryr}
            - {name: cni-conf, mountPath: /etc/cni/net.d, readOnly: true}
            - {name: watcher-token, mountPath: /run/secrets/kuryr-watcher, readOnly: true}
      volumes:
        - name: config
          configMap: {name: kuryr-config}
        - name: socket
          hostPath: {path: /run/kuryr/agent, type: DirectoryOrCreate}
        - name: netns
          hostPath: {path: /run/netns, type: DirectoryOrCreate}
        - name: openvswitch
          hostPath: {path: /run/openvswitch, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /var/lib/kuryr, type: DirectoryOrCreate}
        - name: cni-bin
          hostPath: {path: /opt/cni/bin, type: DirectoryOrCreate}
        - name: cni-conf
          hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}
        # The API server refuses this token, so a watcher cannot act as its callers.
        - name: watcher-token
          projected:
            sources:
              - serviceAccountToken: {audience: kuryr-watcher, expirationSeconds: 3600, path: token}

apiVersion: apps/v1
kind: Deployment
metadata:
  name: kuryr-policy
  namespace: kube-system
  labels:
    app.kubernetes.io/component: policy
spec:
  replicas: 1
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/component: policy
  template:
    metadata:
      labels:
        app.kubernetes.io/component: policy
      annotations:
        prometheus.io/port: "9658"
    spec:
      serviceAccountName: kuryr-policy
      priorityClassName: system-cluster-critical
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      # A worker that a tenant's pod breaks out on should hold none of our tokens.
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              preference:
                matchExpressions: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
      # Of two replicas on one node, only one works.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          labelSelector:
            matchLabels: {app.kubernetes.io/component: policy}
          matchLabelKeys: [pod-template-hash]
      nodeSelector:
        kubernetes.io/os: linux
      # No node is ready before Kuryr runs.
      tolerations:
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoSchedule}
        - {key: node.kubernetes.io/network-unavailable, operator: Exists, effect: NoSchedule}
        - {key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists, effect: NoSchedule}
        - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
        - {key: node-role.kubernetes.io/master, operator: Exists, effect: NoSchedule}
        - {key: CriticalAddonsOnly, operator: Exists}
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
      containers:
        - name: policy
          image: kuryr
          imagePullPolicy: IfNotPresent
          args:
            - policy
            - --config-file=/etc/kuryr/kuryr.conf
            - --config-file=/etc/kuryr-credentials/credentials.conf
          env:
            - {name: KURYR_STARTED_FILE, value: /dev/shm/kuryr-started}
            - {name: OS_KUBERNETES__LEASE_NAMESPACE, value: kuryr-system}
            - {name: OS_WATCHER__TOKEN_FILE, value: /run/secrets/kuryr-watcher/token}
          # It declares no ports, so that its successor can wait beside it. That is probed at the same ones.
          startupProbe:
            exec: {command: [kuryr, local, started]}
            periodSeconds: 1
            timeoutSeconds: 15
            failureThreshold: 1000000
          readinessProbe:
            httpGet: {path: /ready, port: 8085}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 5
          livenessProbe:
            httpGet: {path: /alive, port: 8085}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 512Mi}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsUser: 0 # owns the socket's folder on the host
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            seLinuxOptions: {type: spc_t} # a hostPath keeps the host's labels
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: config, mountPath: /etc/kuryr, readOnly: true}
            - {name: socket, mountPath: /run/kuryr/policy}
            # Without subPath, so that a changed Secret reaches the running process.
            - {name: credentials, mountPath: /etc/kuryr-credentials, readOnly: true}
            - {name: watcher-token, mountPath: /run/secrets/kuryr-watcher, readOnly: true}
      volumes:
        - name: config
          configMap: {name: kuryr-config}
        - name: socket
          hostPath: {path: /run/kuryr/policy, type: DirectoryOrCreate}
        - name: credentials
          secret: {secretName: kuryr-credentials, defaultMode: 0400}
        # The API server refuses this token, so a watcher cannot act as its callers.
        - name: watcher-token
          projected:
            sources:
              - serviceAccountToken: {audience: kuryr-watcher, expirationSeconds: 3600, path: token}

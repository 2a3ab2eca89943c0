# Prepares the cloud, and stores the settings for which Kuryr's pods wait.
apiVersion: batch/v1
kind: Job
metadata:
  name: kuryr-init
  namespace: kube-system
spec:
  # It may have to wait for a larger quota.
  backoffLimit: 1000
  # A finished Job would refuse an upgrade's image. A second run finds what the first has made.
  ttlSecondsAfterFinished: 3600
  template:
    spec:
      restartPolicy: OnFailure
      priorityClassName: system-cluster-critical
      hostNetwork: true
      dnsPolicy: Default
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector:
        node-role.kubernetes.io/control-plane: ""
      tolerations:
        - operator: Exists
      containers:
        - name: init
          image: kuryr
          imagePullPolicy: IfNotPresent
          args: [init, --in-cluster, --cloud=kuryr, --kubeconfig=/etc/kubernetes/admin.conf]
          env:
            - {name: OS_CLIENT_CONFIG_FILE, value: /etc/kuryr-cloud/clouds.yaml}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            seLinuxOptions: {type: spc_t} # a hostPath keeps the host's labels
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: cloud, mountPath: /etc/kuryr-cloud, readOnly: true}
            - {name: kubeconfig, mountPath: /etc/kubernetes/admin.conf, readOnly: true}
      volumes:
        - name: cloud
          secret: {secretName: kuryr-cloud, defaultMode: 0400}
        # It names an address of the API server that works with no pod network, and leaves no strong account behind.
        - name: kubeconfig
          hostPath: {path: /etc/kubernetes/admin.conf, type: File}

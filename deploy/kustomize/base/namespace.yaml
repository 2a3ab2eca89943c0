# Holds Kuryr's Leases and no workload, so that its Roles cannot touch those of the control plane.
apiVersion: v1
kind: Namespace
metadata:
  name: kuryr-system

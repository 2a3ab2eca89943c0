# Refuses to delete the CRDs, whose records say which pod has which port, and the namespace of the Leases. After a
# mistaken `kubectl delete -k`, applying again then restores everything. `kuryr uninstall cluster` lifts it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: kuryr-guard
  # The same command deletes the guard. This keeps it in force when that command is repeated.
  finalizers: [kuryr.openstack.org/guard]
spec:
  matchConstraints:
    objectSelector:
      matchLabels: {app.kubernetes.io/name: kuryr}
    resourceRules:
      - apiGroups: [apiextensions.k8s.io]
        apiVersions: [v1]
        operations: [DELETE]
        resources: [customresourcedefinitions]
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [DELETE]
        resources: [namespaces]
        resourceNames: [kuryr-system]
  validations:
    - expression: "false"
      reason: Forbidden
      message: running pods depend on it. Apply Kuryr again, or remove it with `kuryr uninstall cluster`
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: kuryr-guard
  finalizers: [kuryr.openstack.org/guard]
spec:
  policyName: kuryr-guard
  validationActions: [Deny]

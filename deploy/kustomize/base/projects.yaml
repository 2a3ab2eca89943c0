# Kuryr acts as the project that a Namespace names, so naming one takes a cluster-wide right. Bind the role below to
# whatever provisions namespaces.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: kuryr-projects
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [namespaces, namespaces/status, namespaces/finalize]
  variables:
    - name: key
      expression: "'openstack.org/kuryr-project'"
    - name: after
      expression: "has(object.metadata.annotations) && variables.key in object.metadata.annotations ? [object.metadata.annotations[variables.key]] : []"
    - name: before
      expression: "oldObject != null && has(oldObject.metadata.annotations) && variables.key in oldObject.metadata.annotations ? [oldObject.metadata.annotations[variables.key]] : []"
  validations:
    - expression: >-
        variables.after == variables.before || authorizer.group('openstack.org').resource('kuryrprojects')
        .name(size(variables.after) > 0 ? variables.after[0] : '').check('use').allowed()
      reason: Forbidden
      message: openstack.org/kuryr-project may be set or removed only with the ClusterRole kuryr-assign-projects
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: kuryr-projects
spec:
  policyName: kuryr-projects
  validationActions: [Deny]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuryr-assign-projects
rules:
  # The API server has no such resource. With `resourceNames`, a role allows only those projects.
  - apiGroups: [openstack.org]
    resources: [kuryrprojects]
    verbs: [use]

# Nodes lead pods' calls for a load balancer's address to its Service, so giving one takes a cluster-wide right.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: kuryr-service-status
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [services/status]
  variables:
    - {name: after, expression: "object.?status.?loadBalancer.?ingress.orValue([])"}
    - {name: before, expression: "oldObject.?status.?loadBalancer.?ingress.orValue([])"}
  validations:
    - expression: >-
        size(variables.after) == 0 || variables.after == variables.before
        || ['patch', 'update'].exists(verb, authorizer.group('').resource('services').subresource('status').check(verb).allowed())
      reason: Forbidden
      message: status.loadBalancer may be set only with a cluster-wide right to write services/status
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: kuryr-service-status
spec:
  policyName: kuryr-service-status
  validationActions: [Deny]

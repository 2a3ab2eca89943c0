# lb fills this in while a Service has a floating IP, so that its new pods get a readiness gate.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: kuryr-readiness-gate

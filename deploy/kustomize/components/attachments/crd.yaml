apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: network-attachment-definitions.k8s.cni.cncf.io
  labels:
    app.kubernetes.io/name: kuryr # for the guard against deletion
spec:
  group: k8s.cni.cncf.io
  scope: Namespaced
  names:
    kind: NetworkAttachmentDefinition
    plural: network-attachment-definitions
    singular: network-attachment-definition
    shortNames: [net-attach-def]
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: A network on which pods can ask for an extra interface.
          type: object
          properties:
            spec:
              type: object
              properties:
                config:
                  description: A CNI configuration, as JSON. Kuryr reads the annotation openstack.org/kuryr-config instead.
                  type: string

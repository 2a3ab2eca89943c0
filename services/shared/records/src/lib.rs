//! The records kept in Kubernetes.

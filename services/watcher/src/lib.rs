//! Streams the cluster's state to the other services.

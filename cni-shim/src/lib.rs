//! The CNI plugin, which forwards each call to the node's agent.

//! Wires a node's ports and serves the CNI shim.

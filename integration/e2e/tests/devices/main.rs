//! SR-IOV and DPDK under the lab profile `namespaces`. `integration/matrix` boots the lab that these need.

mod guest;
mod kubelet;
mod nested_dpdk;
mod sriov;
mod testpmd;
mod vhost_user;

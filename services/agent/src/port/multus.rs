//! Multus makes one call for each of a pod's interfaces, names each itself, and refuses a name that exists.

use kuryr_records::ledger::Port;

/// The port for the call that has this network and link name. `free` are the pod's extra ports that no earlier call
/// of this sandbox has taken.
pub fn port_for<'a>(free: &[&'a Port], network: &str, ifname: &str, prefix: &str) -> Option<&'a Port> {
    // Both number the unnamed ones by their place in the pod's annotation.
    let ours = ifname.strip_prefix("net").map(|number| format!("{prefix}{number}"));
    let definition = |port: &Port| {
        port.holder.as_ref().is_some_and(|it| it.attachment.rsplit('/').next() == Some(network))
    };
    let rank = |port: &&Port| (port.interface() != ifname, Some(port.interface()) != ours.as_deref());
    free.iter().copied().filter(|port| definition(port)).min_by_key(rank)
}

#[cfg(test)]
mod tests {
    use kuryr_records::ledger::{Holder, PortFields};

    use super::*;

    #[test]
    fn a_call_gets_the_port_of_its_definition_that_has_its_name_or_its_number() {
        let ports =
            [("bak0", "x/storage"), ("eth1", "x/storage"), ("eth3", "x/storage"), ("eth4", "y/other")].map(
                |(interface, attachment)| {
                    let holder = Holder {
                        interface: interface.into(),
                        attachment: attachment.into(),
                        ..Holder::default()
                    };
                    Port::from(PortFields {
                        holder: Some(holder),
                        ..PortFields::idle(String::new(), Default::default())
                    })
                },
            );
        let chosen =
            |network, ifname| port_for(&ports.each_ref(), network, ifname, "eth").map(|it| it.interface());
        assert_eq!(
            ["net1", "bak0", "net3"].map(|it| chosen("storage", it).unwrap()),
            ["eth1", "bak0", "eth3"]
        );
        assert_eq!([chosen("other", "net5"), chosen("unknown", "net1")], [Some("eth4"), None]);
    }
}

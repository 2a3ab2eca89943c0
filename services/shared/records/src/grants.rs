//! The Neutron tags that say which namespace may name a security group or a floating IP.

/// The operator's. A namespace's name follows, or `*`.
pub const GRANT: &str = "kuryr-namespace=";
/// The operator's too. It lets a namespace's policies name a group, but not its pods join it.
pub const PEER_GRANT: &str = "kuryr-peer-of=";
/// In a NetworkPolicy's peer, a selector of this label alone names security groups.
pub const GROUP_LABEL: &str = "openstack.org/security-group";
/// Ours, on a floating IP. The UID of the namespace that first used it follows.
const CLAIM: &str = "kuryr-claim=";

fn values<'a>(tags: &'a [String], key: &'a str) -> impl Iterator<Item = &'a str> {
    tags.iter().filter_map(move |tag| tag.strip_prefix(key))
}

pub fn is_granted(tags: &[String], namespace: &str) -> bool {
    values(tags, GRANT).any(|name| name == namespace || name == "*")
}

pub fn is_peer_of(tags: &[String], namespace: &str) -> bool {
    values(tags, PEER_GRANT).any(|name| name == namespace || name == "*")
}

pub fn is_claimed(tags: &[String]) -> bool {
    values(tags, CLAIM).next().is_some()
}

/// The floating IP's tags once the namespace has used it. `None` if they are that already.
pub fn claimed(tags: &[String], uid: &str) -> Option<Vec<String>> {
    let others = tags.iter().filter(|tag| !tag.starts_with(CLAIM)).cloned();
    values(tags, CLAIM).ne([uid]).then(|| others.chain([format!("{CLAIM}{uid}")]).collect())
}

/// Why the namespace may not take a floating IP, if so. `exists` says whether a namespace has this UID.
pub fn refusal(tags: &[String], namespace: &str, uid: &str, exists: impl Fn(&str) -> bool) -> Option<String> {
    let is_reserved = values(tags, GRANT).next().is_some();
    let is_taken = is_reserved || values(tags, CLAIM).any(|other| other != uid && exists(other));
    (is_taken && !is_granted(tags, namespace))
        .then(|| format!("belongs to another namespace; the operator can give it the tag {GRANT}{namespace}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_floating_ip_stays_with_its_first_namespace_until_that_is_deleted_or_the_operator_says_otherwise() {
        let may = |tags: &[String], name: &str, alive: bool| refusal(tags, name, name, |_| alive).is_none();
        let used = claimed(&["other".into()], "a").unwrap();
        assert_eq!(used, ["other", "kuryr-claim=a"]);
        assert_eq!(claimed(&used, "a"), None);
        assert_eq!(
            [may(&[], "b", true), may(&used, "a", true), may(&used, "b", true), may(&used, "b", false)],
            [true, true, false, true]
        );
        let reserved = [used, vec!["kuryr-namespace=b".into()]].concat();
        assert_eq!([may(&reserved, "a", true), may(&reserved, "b", true)], [false, true]);
        assert_eq!(claimed(&reserved, "b").unwrap(), ["other", "kuryr-namespace=b", "kuryr-claim=b"]);
    }
}

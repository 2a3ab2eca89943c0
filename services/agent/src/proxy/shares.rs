//! No namespace gets more than half of a node's table. No I/O.

use std::collections::{BTreeSet, HashMap};

use kuryr_proto::Key;

use super::plan::{Plan, UDP};

/// Frontends, backends, and backends for UDP or affinity.
type Size = [usize; 3];
const MOST: Size = [1 << 16, 1 << 18, 1 << 16];

#[derive(Default)]
pub struct Shares {
    owners: HashMap<Key, Size>,
    namespaces: HashMap<String, (Size, BTreeSet<Key>)>,
}

fn size_of(plan: &Plan) -> Size {
    let pools = plan
        .pools
        .iter()
        .map(|(id, pool)| (pool.backends.len(), id.protocol == UDP || pool.affinity_seconds > 0));
    pools.fold([plan.claims.len(), 0, 0], |[frontends, all, kept], (size, keeps)| {
        [frontends, all + size, kept + size * usize::from(keeps)]
    })
}

impl Shares {
    /// Empties a plan for which its namespace has no room. Gives the owners that may fit now.
    pub fn fit(&mut self, owner: &Key, plan: &mut Plan) -> BTreeSet<Key> {
        let (before, mut size) = (self.owners.remove(owner).unwrap_or_default(), size_of(plan));
        let (total, refused) = self.namespaces.entry(owner.namespace.clone()).or_default();
        let fits = (0..3).all(|at| total[at] - before[at] + size[at] <= MOST[at]);
        refused.remove(owner);
        if !fits {
            refused.insert(owner.clone());
            let problems = vec!["nodes do not translate it: its namespace has half of their tables".into()];
            (*plan, size) = (Plan { problems, ..Plan::default() }, Size::default());
        }
        (0..3).for_each(|at| total[at] = total[at] - before[at] + size[at]);
        let hopeful =
            if fits && (0..3).any(|at| size[at] < before[at]) { refused.clone() } else { BTreeSet::new() };
        if *total == Size::default() && refused.is_empty() {
            self.namespaces.remove(&owner.namespace);
        }
        self.owners.extend((size != Size::default()).then(|| (owner.clone(), size)));
        hopeful
    }
}

#[cfg(test)]
mod tests {
    use kuryr_proto::{Kind, Service, ServicePort};

    use super::*;
    use crate::proxy::plan::Place;

    #[test]
    fn a_namespace_stops_at_half_of_the_table_and_another_goes_on() {
        let ports = (1..=8192)
            .map(|port| ServicePort { protocol: "TCP".into(), port, ..Default::default() })
            .collect();
        let service = Service { cluster_ips: vec!["10.96.0.9".into()], ports, ..Service::default() };
        let key = |namespace: &str, number: u8| Key {
            kind: Kind::Service,
            namespace: namespace.into(),
            name: number.to_string(),
        };
        let mut shares = Shares::default();
        let mut fits = |key| {
            let mut plan = Plan::of_service(&service, &[], &Place { translates: true, ..Place::default() });
            shares.fit(&key, &mut plan);
            !plan.claims.is_empty()
        };
        assert!((0..8).all(|number| fits(key("a", number))) && !fits(key("a", 8)) && fits(key("b", 0)));
        assert_eq!(shares.fit(&key("a", 0), &mut Plan::default()), [key("a", 8)].into());
    }
}

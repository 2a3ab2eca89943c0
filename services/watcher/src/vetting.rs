//! Marks the endpoints to which a node port may not lead. No agent knows whose the cluster's addresses are. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::IpAddr,
    sync::Arc,
};

use kuryr_proto::{EndpointSlice, Key, Kind, ObjectName, object::Body};
use kuryr_runtime::{
    multimap::MultiMap,
    stream::holders::{Holders, Verdict},
};

#[derive(Default)]
pub struct Vetting {
    holders: Holders,
    /// The Services that have node ports.
    open: HashSet<ObjectName>,
    /// Of those Services' slices, whether each address is foreign; and the other way round.
    marks: BTreeMap<ObjectName, HashMap<IpAddr, bool>>,
    listers: MultiMap<IpAddr, Arc<ObjectName>>,
    /// Every slice's Service, and the other way round.
    owners: HashMap<ObjectName, String>,
    slices: MultiMap<ObjectName, String>,
}

impl Vetting {
    /// Marks the object if it is a slice. Gives the other slices whose marks it has outdated.
    pub fn apply(&mut self, key: &Key, body: Option<&mut Body>) -> BTreeSet<ObjectName> {
        let name = ObjectName::new(&key.namespace, &key.name);
        if key.kind == Kind::EndpointSlice {
            self.set_slice(
                name,
                if let Some(Body::EndpointSlice(slice)) = body { Some(slice) } else { None },
            );
            return BTreeSet::new();
        }
        let (body, mut outdated) = (body.as_deref(), BTreeSet::new());
        let moved = self.holders.set(key, body);
        let mut doubted =
            Vec::from_iter(moved.iter().flat_map(|ip| self.listers.get(ip).map(move |it| (&**it, ip))));
        if key.kind == Kind::Pod && self.holders.set_pod(&name, body) {
            let own = self
                .marks
                .range(ObjectName::new(&key.namespace, "")..)
                .take_while(|it| it.0.namespace == key.namespace);
            doubted.extend(own.flat_map(|(slice, marks)| marks.keys().map(move |ip| (slice, ip))));
        }
        doubted.retain(|(slice, ip)| self.marks[slice][ip] != self.is_foreign(**ip, &slice.namespace));
        outdated.extend(doubted.into_iter().map(|it| it.0.clone()));
        let is_open = matches!(body, Some(Body::Service(service)) if !service.node_ports.is_empty());
        if key.kind == Kind::Service
            && if is_open { self.open.insert(name.clone()) } else { self.open.remove(&name) }
        {
            outdated.extend(self.slices.get(&name).map(|slice| ObjectName::new(&key.namespace, slice)));
        }
        outdated
    }

    fn is_foreign(&self, address: IpAddr, namespace: &str) -> bool {
        self.holders.judge(address, namespace, 0, true) != Verdict::Serves
    }

    fn set_slice(&mut self, name: ObjectName, slice: Option<&mut EndpointSlice>) {
        let name = Arc::new(name);
        if let Some(service) = self.owners.remove(&name) {
            self.slices.set(&ObjectName::new(&name.namespace, &service), &name.name, false);
        }
        self.marks.remove(&name).iter().flatten().for_each(|(ip, _)| self.listers.set(ip, &name, false));
        let Some(slice) = slice else { return };
        let service = ObjectName::new(&name.namespace, &slice.service);
        self.owners.insert((*name).clone(), slice.service.clone());
        self.slices.set(&service, &name.name, true);
        for endpoint in &mut slice.endpoints {
            let address = endpoint.address.parse::<IpAddr>().ok().filter(|_| self.open.contains(&service));
            let address = address.map(|ip| ip.to_canonical());
            endpoint.foreign = address.is_some_and(|ip| self.is_foreign(ip, &name.namespace));
            if let Some(address) = address {
                self.listers.set(&address, &name, true);
                self.marks.entry((*name).clone()).or_default().insert(address, endpoint.foreign);
            }
        }
    }
}

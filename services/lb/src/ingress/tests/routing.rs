//! Holds the policies, read as an amphora reads them, to a plain reading of the Ingress specification.

use kuryr_cloud::octavia::{Collection, Condition};
use proptest::{collection::vec, option, prelude::*, sample::select, test_runner::RngSeed};
use serde_json::json;

use super::*;
use crate::model::write::Write;

const HOSTS: [&str; 6] = ["", "a.test", "b.test", "*.test", "c.a.test", "*.a.test"];
const PATHS: [&str; 8] = ["/", "/a", "/a/", "/ab", "/a/b", "/a/b/", "/a.b", "/A"];
const ASKED_HOSTS: [&str; 7] =
    ["a.test", "b.test:80", "c.test", "c.a.test", "d.a.test", "e.d.a.test", "test"];
const ASKED_PATHS: [&str; 11] =
    ["/", "/a", "/a/", "/ab", "/abc", "/a/b", "/a/b/", "/a/bc", "/a/b/c", "/axb", "/A"];

#[derive(Debug)]
struct World {
    /// Oldest first.
    ingresses: Vec<Object>,
    /// A host whose certificate is missing.
    uncertified: &'static str,
}

fn worlds() -> impl Strategy<Value = World> {
    let rules = vec((select(&HOSTS[..]), select(&PATHS[..]), any::<bool>(), 0..4), 0..5);
    let each = (select(&["x", "x", "y"][..]), rules, option::weighted(0.3, 0..4), prop::bool::weighted(0.3));
    (vec(each, 0..5), select(&HOSTS[..])).prop_map(|(all, uncertified)| {
        let ingresses = all.into_iter().enumerate().map(|(at, (namespace, rules, default, tls))| {
            let rules = rules
                .into_iter()
                .map(|(host, path, exact, to)| Rule { exact, ..rule(host, path, &format!("s{to}")) });
            let mut object = ingress(namespace, &format!("i{at}"), rules.collect());
            object.spec.default_backend = default.map(|to| backend(&format!("d{to}")));
            object.spec.tls.extend(tls.then(Tls::default));
            object
        });
        World { ingresses: ingresses.collect(), uncertified }
    })
}

fn requests() -> impl Iterator<Item = (u16, &'static str, &'static str)> {
    let hosts = [80, 443].into_iter().flat_map(|port| ASKED_HOSTS.map(|host| (port, host)));
    hosts.flat_map(|(port, host)| ASKED_PATHS.map(|path| (port, host, path)))
}

fn segments(path: &str) -> Vec<&str> {
    path.split('/').filter(|segment| !segment.is_empty()).collect()
}

fn wildcard(host: &str) -> String {
    host.split_once('.').map_or("none".into(), |(_, domain)| format!("*.{domain}"))
}

impl World {
    fn table(&self) -> Table {
        table(&self.ingresses, |host| *host != Host::parse(self.uncertified).unwrap())
    }

    /// The Ingresses that have a host, as it is written in their rules.
    fn on(&self, host: &str) -> Vec<&Routing> {
        let names = |spec: &Routing, host: &str| {
            spec.rules.iter().any(|rule| rule.host == host)
                || (host.is_empty() && spec.default_backend.is_some())
        };
        let all = || self.ingresses.iter().map(|object| &object.spec);
        // Only a wildcard that is itself granted keeps others out; one Ingress names its exact hosts first.
        let first_wild = all().position(|spec| names(spec, &wildcard(host)));
        let may = |at: usize, spec: &Routing| {
            first_wild.is_none_or(|wild| wild >= at || self.ingresses[wild].spec.namespace == spec.namespace)
        };
        let holder = all()
            .enumerate()
            .find(|(at, spec)| names(spec, host) && (host.starts_with('*') || may(*at, spec)));
        all()
            .filter(|spec| names(spec, host) && holder.is_some_and(|(_, it)| it.namespace == spec.namespace))
            .collect()
    }

    fn answer(&self, port: u16, host: &str, path: &str) -> Answer {
        let host = host.split(':').next().unwrap();
        let written = [host.to_owned(), wildcard(host), String::new()];
        let Some(written) = written.iter().find(|it| !self.on(it).is_empty()) else { return Answer::Nothing };
        let owners = self.on(written);
        let rules = owners.iter().flat_map(|spec| spec.rules.iter().map(move |rule| (*spec, rule)));
        let matching = rules.filter(|(_, rule)| {
            rule.host == *written
                && if rule.exact {
                    rule.path == path
                } else {
                    segments(path).starts_with(&segments(&rule.path))
                }
        });
        let longest =
            matching.min_by_key(|(_, rule)| (std::cmp::Reverse(segments(&rule.path).len()), !rule.exact));
        let host_has_tls = owners.iter().any(|spec| !spec.tls.is_empty());
        let defaults =
            owners.iter().copied().chain(self.on("")).filter(|spec| spec.namespace == owners[0].namespace);
        let (backend, wants_tls) = match longest {
            Some((spec, rule)) => (rule.backends.first(), !spec.tls.is_empty()),
            None => (defaults.into_iter().find_map(|spec| spec.default_backend.as_ref()), host_has_tls),
        };
        let served =
            backend.map_or(Answer::Nothing, |it| pool(&format!("{}/{}", owners[0].namespace, it.service)));
        match (port, wants_tls, host_has_tls && written != self.uncertified) {
            (80, false, _) | (443, _, true) => served,
            (80, true, true) if written == host => Answer::Redirect(format!("https://{host}")),
            _ => Answer::Nothing,
        }
    }

    fn check(&self, amphora: &Amphora) {
        for (port, host, path) in requests() {
            assert_eq!(
                amphora.ask(port, host, path),
                self.answer(port, host, path),
                "{host}{path} on {port}"
            );
        }
    }
}

/// With a listener on each port, a certificate, a pool and a policy.
fn operator_s() -> Amphora {
    let mut amphora = Amphora::default();
    let pool = amphora.create(
        Collection::Pools,
        json!({"name": "lb/theirs", "description": "kuryr cluster=other router x/k"}),
    );
    let certificates = json!({"protocol": "TERMINATED_HTTPS", "protocol_port": 443, "default_tls_container_ref": "a", "sni_container_refs": ["b"]});
    for listener in [json!({"protocol": "HTTP", "protocol_port": 80}), certificates] {
        let listener = amphora.create(Collection::Listeners, listener);
        let policy = amphora.create(
            Collection::L7Policies,
            json!({"listener_id": listener, "position": 1, "redirect_pool_id": pool}),
        );
        let condition =
            Condition { kind: "HOST_NAME".into(), value: "^theirs$".into(), ..Condition::default() };
        amphora.apply(Write::AddRule { policy, condition });
    }
    amphora
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn every_request_gets_the_backend_that_the_specification_names(before in worlds(), after in worlds()) {
        let mut amphora = Amphora::created(&before.table());
        before.check(&amphora);
        prop_assert_eq!(amphora.converge(&before.table(), |_| {}), []);
        amphora.converge(&after.table(), |_| {});
        after.check(&amphora);
        amphora.converge(&Table::default(), |_| {});
        prop_assert_eq!(amphora.layout, Default::default());
    }

    #[test]
    fn while_an_operator_s_router_is_filled_no_request_goes_astray_and_it_is_left_as_it_was(world in worlds()) {
        let mut amphora = operator_s();
        let answers = Vec::from_iter(requests().map(|(port, host, path)| (port, host, path, world.answer(port, host, path))));
        amphora.converge(&world.table(), |now| {
            for (port, host, path, right) in &answers {
                let answer = now.ask(*port, host, path);
                assert!(answer == *right || answer == Answer::Nothing, "{host}{path} on {port} gets {answer:?}");
            }
        });
        world.check(&amphora);
        amphora.converge(&Table::default(), |_| {});
        prop_assert_eq!(amphora.layout, operator_s().layout);
    }

    #[test]
    fn policies_that_are_moved_or_damaged_are_put_right(world in worlds(), turn in 0..9usize, damaged in 0..9usize) {
        let mut amphora = Amphora::created(&world.table());
        for (_, policies) in &mut amphora.layout.listeners {
            let count = policies.len();
            policies.rotate_left(turn % count);
            policies[..count / 2].reverse();
            let (policy, rules) = &mut policies[damaged % count];
            match turn % 4 {
                0 => policy.provisioning_status = "ERROR".into(),
                1 => policy.admin_state_up = false,
                2 => rules[0].condition.invert ^= true,
                _ => drop(rules.pop()),
            }
        }
        amphora.renumber();
        amphora.converge(&world.table(), |_| {});
        world.check(&amphora);
    }
}

#[test]
fn a_namespace_past_its_paths_or_its_hosts_names_loses_only_its_newest_objects() {
    let object = |namespace, number: usize, host: &dyn Fn(usize) -> String| {
        let rules = (0..1000).map(|at| rule(&host(at), &format!("/{number}/{at}"), "s")).collect();
        ingress(namespace, &format!("i{number}"), rules)
    };
    let (one, long) = (|_| "a.test".to_owned(), |at| format!("h{at}.{0}.{0}.{0}.test", "x".repeat(60)));
    let objects = [
        object("a", 0, &one),
        object("a", 1, &one),
        object("a", 2, &one),
        object("b", 3, &long),
        object("c", 4, &|_| "c.test".into()),
    ];
    let hosts = Hosts::new(&Vec::from_iter(&objects), &Default::default());
    let refused = objects.each_ref().map(|it| !hosts.reports[it.spec.uid.as_str()].notes.is_empty());
    assert_eq!(refused, [false, false, true, true, false]);
}

#[test]
fn at_the_limit_a_namespace_has_all_its_paths() {
    let tenths: usize = std::env::var("KURYR_TENTHS").map_or(10, |it| it.parse().unwrap());
    let object = |number| {
        let rules = (0..100).map(|at| rule(&format!("h{number}-{}.test", at / 10), &format!("/{at}"), "s"));
        ingress("a", &format!("i{number}"), rules.collect())
    };
    assert!(table(&Vec::from_iter((0..2 * tenths).map(object)), |_| true).http.len() >= 200 * tenths);
}

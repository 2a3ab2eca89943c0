//! Objects for the tests, and the tests of what they mean. `routing` holds the policies to the specification.

mod amphora;
mod certificates;
mod routing;

use std::collections::{BTreeMap, BTreeSet};

use kuryr_proto::{
    EndpointSlice, ObjectName, Routing, Service, ServicePort,
    endpoint_slice::Endpoint,
    routing::{Backend, Rule, Tls},
};

use self::amphora::{Amphora, Answer};
use super::{
    hosts::{CLAIMED, Hosts, INVALID, UNSUPPORTED},
    pattern::Host,
    pools::{Pool, Target},
    table::Table,
};
use crate::index::ServiceEntry;
use crate::index::routing::Object;

fn backend(service: &str) -> Backend {
    Backend { service: service.into(), weight: 100, ..Backend::default() }
}

fn rule(host: &str, path: &str, service: &str) -> Rule {
    Rule { host: host.into(), path: path.into(), exact: false, backends: vec![backend(service)] }
}

fn ingress(namespace: &str, name: &str, rules: Vec<Rule>) -> Object {
    let uid = format!("{namespace}/{name}");
    Object {
        is_route: false,
        spec: Routing { namespace: namespace.into(), name: name.into(), uid, rules, ..Routing::default() },
    }
}

/// `tls` is its termination and its policy for HTTP.
fn route(name: &str, rule: Rule, tls: Option<[&str; 2]>) -> Object {
    let [termination, insecure] = tls.unwrap_or_default().map(str::to_owned);
    let tls = tls.iter().map(|_| Tls { inline: true, ..Tls::default() }).collect();
    Object {
        is_route: true,
        spec: Routing { termination, insecure, tls, ..ingress("x", name, vec![rule]).spec },
    }
}

fn hosts<'a>(objects: &'a [Object], held: &[(&str, &str)]) -> Hosts<'a> {
    let held = held.iter().map(|(host, namespace)| ((*host).to_owned(), (*namespace).to_owned())).collect();
    Hosts::new(&Vec::from_iter(objects), &held)
}

/// Each Service has one endpoint, and its pool the name `NAMESPACE/SERVICE`.
fn table(objects: &[Object], has_certificate: impl Fn(&Host) -> bool) -> Table {
    let hosts = hosts(objects, &[]);
    let certified =
        BTreeSet::from_iter(hosts.uses.iter().map(|each| each.host.clone()).filter(has_certificate));
    let targets = hosts.entries.values().flat_map(BTreeMap::values).filter_map(|entry| entry.target.as_ref());
    let pools = targets.map(|target| (target.key.clone(), target.pool(true, |_| service(&[1])).0)).collect();
    Table::new(
        &hosts,
        &certified,
        pools,
        certified.iter().map(|host| format!("https://barbican/{host}")).collect(),
    )
}

/// Its ports are `http`, 80 to 8080, and `admin`, 81 to a named port that is 9090.
fn service(endpoints: &[u8]) -> ServiceEntry {
    let port = |name: &str, port, target: &str| ServicePort {
        name: name.into(),
        protocol: "TCP".into(),
        port,
        target: target.into(),
    };
    let endpoint = |last| Endpoint { address: format!("10.0.0.{last}"), ready: true, ..Endpoint::default() };
    let slice = EndpointSlice {
        ports: vec![port("http", 8080, ""), port("admin", 9090, "")],
        endpoints: endpoints.iter().map(endpoint).collect(),
        ..EndpointSlice::default()
    };
    let service =
        Service { ports: vec![port("http", 80, "8080"), port("admin", 81, "admin")], ..Service::default() };
    ServiceEntry {
        service: Some(service),
        slices: [(String::new(), slice)].into(),
        ..ServiceEntry::default()
    }
}

fn reasons(hosts: &Hosts, uid: &str) -> Vec<&'static str> {
    hosts.reports[uid].notes.keys().copied().collect()
}

fn pool(name: &str) -> Answer {
    Answer::Pool(name.into())
}

#[test]
fn the_oldest_claim_wins_and_an_edit_to_an_older_object_takes_no_host() {
    let objects = [
        ingress("x", "old", vec![rule("a.test", "/", "s"), rule("*.x.test", "/", "s")]),
        ingress(
            "y",
            "new",
            vec![rule("a.test", "/more", "s"), rule("y.x.test", "/", "s"), rule("b.test", "/", "s")],
        ),
        ingress("x", "twin", vec![rule("a.test", "//", "t"), rule("*.test", "/", "t")]),
    ];
    let holders =
        |hosts: &Hosts| Vec::from_iter(hosts.holders.iter().map(|(host, holder)| format!("{host} {holder}")));
    let fresh = hosts(&objects, &[("b.test", "gone")]);
    assert_eq!(holders(&fresh), ["a.test x", "b.test y", "*.test x", "*.x.test x"]);
    assert_eq!(
        ["x/old", "y/new", "x/twin"].map(|uid| reasons(&fresh, uid)),
        [vec![], vec![CLAIMED], vec![CLAIMED]]
    );
    assert_eq!(holders(&hosts(&objects, &[("a.test", "y")]))[0], "a.test y");
}

#[test]
fn a_path_is_literal_text_and_a_bad_rule_affects_no_other() {
    let odd = r#"/a.b(c)*|[d]+{1}^$\&'"<>"#;
    let bad = ["/a b", "/a#b", "/a?b", "/é", "a", "/a\nuse_backend x", &format!("/{}", ".".repeat(130))];
    let mut rules = Vec::from_iter(bad.iter().map(|path| rule("a.test", path, "bad")));
    rules.extend([
        rule("a.test|b.test", "/", "bad"),
        rule("a.test", odd, "odd"),
        rule("a.test", "/v1.0", "dot"),
    ]);
    let objects = [ingress("x", "i", rules)];
    assert_eq!(hosts(&objects, &[]).reports["x/i"].notes[INVALID].len(), bad.len() + 1);
    let amphora = Amphora::created(&table(&objects, |_| true));
    for (host, path, answer) in [
        ("a.test", odd, pool("x/odd")),
        ("A.Test.:80", "/v1.0/", pool("x/dot")),
        ("a.test", "/v1x0", Answer::Nothing),
        ("a.test", "/a.b", Answer::Nothing),
        ("axtest", "/v1.0", Answer::Nothing),
        ("b.test", "/", Answer::Nothing),
    ] {
        assert_eq!(amphora.ask(80, host, path), answer, "{host}{path}");
    }
}

#[test]
fn a_route_chooses_what_http_gets_and_without_a_certificate_gets_nothing() {
    let objects = [
        route("redirect", rule("a.test", "/", "r"), Some(["edge", "Redirect"])),
        route("allow", rule("a.test", "/allow", "a"), Some(["edge", "Allow"])),
        route("none", rule("a.test", "/none", "n"), Some(["edge", ""])),
        route("plain", rule("a.test", "/plain", "p"), None),
        route("through", rule("b.test", "/", "t"), Some(["passthrough", ""])),
    ];
    assert_eq!(reasons(&hosts(&objects, &[]), "x/through"), [UNSUPPORTED]);
    let ask = |certified, port| {
        let amphora = Amphora::created(&table(&objects, |_| certified));
        ["/", "/allow", "/none", "/plain"].map(|path| amphora.ask(port, "a.test", path))
    };
    let redirect = Answer::Redirect("https://a.test".into());
    assert_eq!(ask(true, 80), [redirect, pool("x/a"), Answer::Nothing, pool("x/p")]);
    assert_eq!(ask(true, 443), ["x/r", "x/a", "x/n", "x/p"].map(pool));
    assert_eq!(ask(false, 80), [Answer::Nothing, Answer::Nothing, Answer::Nothing, pool("x/p")]);
}

#[test]
fn a_host_that_only_tls_names_takes_the_rules_that_match_it() {
    let mut object = ingress("x", "i", vec![rule("", "/", "s"), rule("a.own.test", "/", "t")]);
    object.spec.tls =
        vec![Tls { hosts: vec!["b.test".into(), "*.own.test".into()], secret: "s".into(), inline: false }];
    let objects = [object];
    assert_eq!(
        Vec::from_iter(hosts(&objects, &[]).holders.keys().map(Host::to_string)),
        ["a.own.test", "b.test", "*"]
    );
    let amphora = Amphora::created(&table(&objects, |_| true));
    assert_eq!(
        [amphora.ask(443, "b.test", "/"), amphora.ask(443, "a.own.test", "/")],
        ["x/s", "x/t"].map(pool)
    );
    assert_eq!(amphora.ask(80, "b.test", "/"), Answer::Redirect("https://b.test".into()));
    assert_eq!(amphora.ask(80, "c.test", "/"), pool("x/s"));
}

#[test]
fn a_service_s_weight_is_spread_over_the_endpoints_of_the_port_that_is_meant() {
    let members = |backends: &[Backend]| {
        let look_up = |name: &ObjectName| match name.name.as_str() {
            "one" => service(&[1]),
            "two" => service(&[2, 3]),
            _ => ServiceEntry::default(),
        };
        let (Pool { members, .. }, problems) =
            Target::new(&ingress("x", "i", vec![]), backends).unwrap().pool(true, look_up);
        Vec::from_iter(
            members.iter().map(|(socket, member)| format!("{socket} {}", member.weight)).chain(problems),
        )
    };
    let weighed = |service, weight| Backend { weight, ..backend(service) };
    assert_eq!(
        members(&[weighed("one", 30), weighed("two", 10), weighed("idle", 0), weighed("absent", 1)]),
        ["10.0.0.1:8080 256", "10.0.0.2:8080 43", "10.0.0.3:8080 43", "the Service absent does not exist"]
    );
    for (port_name, service_port, target_port, found) in [
        ("admin", 0, 0, "10.0.0.1:9090 256"),
        ("", 81, 0, "10.0.0.1:9090 256"),
        ("", 0, 9090, "10.0.0.1:9090 256"),
        ("", 0, 8080, "10.0.0.1:8080 256"),
        ("", 8080, 0, "the Service one has no TCP port 8080"),
    ] {
        assert_eq!(
            members(&[Backend { port_name: port_name.into(), service_port, target_port, ..backend("one") }]),
            [found]
        );
    }
}

#[test]
fn a_namespace_gets_its_twenty_thousandth_member_and_no_pool_past_that() {
    let target = Target::new(&ingress("x", "web", Vec::new()), &[backend("s")]).unwrap();
    let mut size = 19_997;
    let mut add = |endpoints: &[u8]| {
        let (pool, problems) = target.pool_within(&mut size, true, |_| service(endpoints));
        (pool.members.len(), problems.join("").contains("20000 members"))
    };
    assert_eq!([add(&[1, 2]), add(&[1, 2]), add(&[1])], [(2, false), (0, true), (1, false)]);
}

//! Which certificates serve, when they change, fail or name each other's hosts.

use kuryr_records::router::Certificate;

use super::*;
use crate::ingress::certificates::{Chooser, Offer, Origin, Use};

fn origin(namespace: &str) -> Origin {
    Origin { namespace: namespace.into(), name: "tls".into(), inline: false }
}

/// From `ID NAME…`.
fn certificate(text: &str) -> Certificate {
    let (id, names) = text.split_once(' ').unwrap();
    Certificate {
        id: id.into(),
        names: names.split(' ').map(str::to_owned).collect(),
        ..Certificate::default()
    }
}

/// Each namespace, oldest first, has a host, what its Secret holds, and what has served for it so far. Gives the
/// chosen certificates, the hosts that are served, and the namespaces that get an Event.
fn choose(tenants: &[[&str; 4]], default: Option<&str>) -> [String; 3] {
    let objects = Vec::from_iter(tenants.iter().map(|[namespace, ..]| ingress(namespace, "i", vec![])));
    let uses = tenants.iter().zip(&objects).map(|([namespace, host, holds, _], owner)| Use {
        owner,
        host: Host::parse(host).unwrap(),
        origin: (*holds != "none").then(|| origin(namespace)),
    });
    let served = tenants.iter().filter(|[.., served]| !served.is_empty());
    let stored = Vec::from_iter(served.map(|[namespace, .., served]| Certificate {
        proven: true,
        origins: [format!("{namespace}/secret/tls")].into(),
        ..certificate(served)
    }));
    let offer = |origin: &Origin| match tenants
        .iter()
        .find(|it| it[0] == origin.namespace)
        .map(|it| it[2])
        .or(default)
    {
        Some("faulty") => Offer::Faulty("junk".into()),
        Some("absent") | None => Offer::Absent,
        Some(text) => Offer::Sound(certificate(text)),
    };
    let operator_s = default.map(|_| origin("operator"));
    let choice = Chooser { default: operator_s.as_ref(), stored: &stored, one_at_a_time: true }
        .choose(&Vec::from_iter(uses), offer);
    let told = BTreeSet::from_iter(choice.notes.iter().map(|(object, _)| object.spec.namespace.clone()));
    [
        choice.certificates.into_iter().map(|it| it.id).collect(),
        choice.hosts.iter().map(Host::to_string).collect(),
        Vec::from_iter(told),
    ]
    .map(|words| words.join(" "))
}

#[test]
fn new_certificates_join_singly_and_the_old_serves_until_its_secret_is_gone() {
    let rotating = [["x", "a.test", "A2 a.test", "A1 a.test"], ["y", "b.test", "B2 b.test", "B1 b.test"]];
    assert_eq!(choose(&rotating, None), ["A2 B1", "a.test b.test", ""]);
    let failing = [
        ["x", "a.test", "faulty", "A1 a.test"],
        ["y", "b.test", "absent", "B1 b.test"],
        ["z", "c.test", "faulty", ""],
    ];
    assert_eq!(choose(&failing, None), ["A1", "a.test", "x y z"]);
}

#[test]
fn a_certificate_takes_no_host_from_another_namespace_however_old_its_own_is() {
    let victim = ["y", "b.test", "B b.test", "B b.test"];
    assert_eq!(
        choose(&[["x", "a.test", "A2 a.test b.test", "A1 a.test"], victim], None),
        ["B A1", "a.test b.test", "x"]
    );
    assert_eq!(choose(&[["x", "a.test", "A a.test b.test", ""], victim], None), ["B", "b.test", "x"]);
    // An exact name beats a wildcard, so these two get along.
    assert_eq!(choose(&[["x", "a.test", "A *.test", ""], victim], None), ["B A", "a.test b.test", ""]);
    let wild = ["y", "*.y.test", "W *.y.test", "W *.y.test"];
    assert_eq!(choose(&[["x", "a.test", "A a.test www.y.test", ""], wild], None), ["W", "*.y.test", "x"]);
}

#[test]
fn namespaces_can_share_a_wildcard_or_the_default() {
    let shared = |x, y| choose(&[["x", "a.test", x, "W1 *.test"], ["y", "b.test", y, "W1 *.test"]], None);
    assert_eq!(shared("W2 *.test", "W1 *.test"), ["W1", "a.test b.test", "x"]);
    assert_eq!(shared("W2 *.test", "W2 *.test"), ["W2", "a.test b.test", ""]);
    let bare = [["x", "a.test", "A a.test", "A a.test"], ["y", "b.test", "none", ""]];
    assert_eq!(choose(&bare, None), ["A", "a.test", "y"]);
    assert_eq!(choose(&bare, Some("D *.test")), ["D A", "a.test b.test", ""]);
}

#[test]
fn a_neighbour_whose_certificate_fits_nothing_holds_up_no_renewal() {
    let tenants = [["y", "a.test", "W2 *.test", "W1 *.test"], ["x", "z.test", "J junk", "J junk"]];
    assert_eq!(choose(&tenants, None)[0], "J W2");
}

//! `kuryr flows`, and its metric.

use kuryr_integration::{
    Json, Lab,
    client::Client,
    command::{cmd, kuryr},
    node::{NODE1, NODE2},
    packets::Port,
    wait::{eventually, such_that},
    workload::AGENT,
};
use serde_json::json;

#[test]
#[ignore = "needs the lab"]
fn failed_connections_are_listed_and_followed_with_names_and_policies_and_others_are_not() {
    let lab = Lab::shared();
    let name = &lab.namespace;
    let (server, caller) = (lab.backend("a", NODE1), lab.start("caller", NODE2));
    let (web, empty) =
        (lab.service("web").create(), lab.service("empty").with("selector", json!({"no": "pod"})).create());
    let (client, ip) = (Client::inside(&caller), server.ip());
    let _udp = Client::inside(&server).echo(7053);
    client.reaches(&web.ip, 80, &["a:7001"]);
    eventually("a datagram is answered", || {
        such_that(client.probe([(&*ip, Port::Udp(7053))])?, |open| open[0])
    });

    let flows = |filter: &str| {
        let all = kuryr(&format!("flows -n {name} {filter} -o json")).json();
        let line = |it: &serde_json::Value| {
            ["protocol", "destination", "reason", "service", "peer", "because"]
                .map(|key| it[key].as_str().unwrap_or("-"))
                .join(" ")
        };
        Vec::from_iter(all.items().iter().map(|it| (line(it), it["count"].as_u64())))
    };
    let shows = |wanted: &[String]| {
        eventually("they are listed", || {
            such_that(flows("--pod caller"), |all| {
                wanted.iter().all(|it| all.iter().any(|(line, _)| line == it))
            })
        })
    };
    for target in [(&*ip, Port::Tcp(9)), (&*ip, Port::Udp(9)), (&*empty.ip, Port::Tcp(80))] {
        assert!(client.probe([target]).unwrap_err().contains("refused"));
    }
    let refused = [
        format!("TCP {ip}:9 refused - {name}/a nothing listens on that port"),
        format!("UDP {ip}:9 refused - {name}/a nothing listens on that port"),
        format!("TCP {}:80 no_backend {name}/empty - the Service has no ready backend", empty.ip),
    ];
    let before = shows(&refused);
    (0..20).for_each(|_| drop(client.fetch(&web.ip, 80).unwrap()));
    assert_eq!(client.probe([(&*ip, Port::Udp(7053))]), Ok(vec![true]));

    let follower = kuryr(&format!("flows --follow -n {name}")).spawn();
    follower.await_log("no_backend");
    lab.home().enforce("closed", json!({"podSelector": {"matchLabels": {"selected": "true"}}}));
    client.await_shut_out(&ip, 7001);
    client.probe([(&*web.ip, Port::Tcp(80)), (&*ip, Port::Udp(7054))]).unwrap();
    let denial = format!("{name}/a ingress: denied, as no rule of {name}/closed allows it");
    let after = shows(&[
        format!("TCP {}:80 unanswered {name}/web {denial}", web.ip),
        format!("UDP {ip}:7054 unanswered - {denial}"),
    ]);
    follower.await_log(&format!("service {name}/web > {name}/a"));
    println!("{}", kuryr("flows").run());

    let count = |all: &[(String, Option<u64>)], start: &str| {
        all.iter().filter(|it| it.0.starts_with(start)).filter_map(|it| it.1).sum::<u64>()
    };
    for (start, more) in [(format!("TCP {}:80", web.ip), 1), (format!("UDP {ip}:7053"), 0)] {
        assert!(count(&after, &start) <= count(&before, &start) + more, "{before:?} {after:?}");
    }
    assert_eq!(flows("--pod a"), []);
    let metrics = cmd(&format!("curl -sS http://{}:{}/metrics", NODE2.address, AGENT.metrics_port)).run();
    assert!(
        metrics.contains(&format!(
            "kuryr_failed_connections_total{{namespace=\"{name}\",reason=\"no_backend\"}} 1"
        )),
        "{metrics}"
    );
    drop(follower);
    eventually("nothing follows on the nodes", || {
        such_that(cmd("pgrep -f").arg(format!("^kuryr local flows --namespace={name}")).outcome(), |it| {
            it.code == Some(1)
        })
    });
}

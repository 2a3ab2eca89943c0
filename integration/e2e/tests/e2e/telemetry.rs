//! Metrics and traces.

use kuryr_integration::{
    Lab,
    node::{NODE1, Node},
    wait::{check, eventually, such_that},
    web,
    workload::{AGENT, IPAM_PORT, WATCHER, Workload},
};

fn page(workload: Workload, node: Node) -> String {
    let (status, page) = web::get(node.address, workload.metrics_port, "/metrics").unwrap();
    assert_eq!(status, 200, "{page}");
    page
}

#[test]
#[ignore = "needs the lab"]
fn a_pods_start_shows_in_the_metrics_of_each_service() {
    let lab = Lab::shared();
    let (watcher, ipam_port) = (WATCHER.pods()[0].node(), IPAM_PORT.pods()[0].node());
    let counters = [
        (WATCHER, watcher, "kuryr_watcher_changes_total", ""),
        (IPAM_PORT, ipam_port, "kuryr_port_assignments_total", ""),
        (AGENT, NODE1, "kuryr_cni_request_duration_seconds_count", r#"command="ADD""#),
    ];
    let read = |(workload, node, name, label): (Workload, Node, &str, &str)| {
        web::metric(&page(workload, node), name, |labels| labels.contains(label)).unwrap_or(0.0)
    };
    let before = counters.map(read);

    lab.start("counted", NODE1).active_record();

    for (counter, before) in counters.into_iter().zip(before) {
        eventually(&format!("{} grows from {before}", counter.2), || {
            such_that(read(counter), |now| *now > before)
        });
    }
    eventually("ipam-port reports its calls, the quota and the subnet", || {
        let page = page(IPAM_PORT, ipam_port);
        let value = |name, label| web::metric(&page, name, |labels| labels.contains(label));
        let unlimited = value("kuryr_quota_free_count", r#"resource="ports""#) == Some(-1.0);
        let free_addresses = value("kuryr_port_quota_per_subnet", "subnet_id=") > Some(60_000.0);
        check(
            unlimited && free_addresses && value("kuryr_cloud_requests_total", "") > Some(0.0),
            format_args!("{page}"),
        )
    });
}

#[test]
#[ignore = "needs the lab"]
fn a_pods_start_is_one_trace_across_all_four_programs() {
    let lab = Lab::shared();
    let pod = lab.start("traced", NODE1);
    pod.ip();

    eventually("the trace has spans of each program", || {
        such_that(lab.traces().trace(&pod.uid.replace('-', "")), |spans| {
            ["kuryr-watcher", "kuryr-ipam-port", "kuryr-agent", "kuryr-cni"]
                .iter()
                .all(|service| spans.iter().any(|span| span.service == *service))
        })
    });
}

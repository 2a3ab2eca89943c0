//! The shell blocks of the manual, as they are written, in the order of an installation's life.

use std::fs;

use kuryr_integration::{
    Json,
    command::{cmd, kubectl},
    env,
    namespace::Namespace,
    neutron,
    newcomer::kuryr,
    node::{NODE1, NODES},
    wait::{eventually, such_that},
    workload::{IPAM_PORT, WORKLOADS},
};
use serde_json::json;

const HOME: &str = "/data/reader";
const IMAGES: [&str; 2] = ["registry.example/kuryr:0.1.0", "registry.example/kuryr:0.2.0"];

/// A line that ends in a comment about each node runs there, with that node's name.
fn run(page: &str, heading: &str) -> String {
    let text = fs::read_to_string(format!("docs/{page}.md")).unwrap();
    let section = text.split_once(&format!("# {heading}\n")).expect(heading).1;
    let section = section.split("\n##").next().unwrap();
    let blocks = section.split("```sh\n").skip(1).map(|block| block.split("```").next().unwrap());
    let mut script = format!(
        "cd {HOME}; export PATH=/data/bin:$PATH PROJECT_ID={}; unset ${{!OS_*}}\n",
        env("LAB_TENANT_A")
    );
    for line in blocks.flat_map(str::lines) {
        for node in if line.contains("on each node") { NODES.map(Some).to_vec() } else { vec![None] } {
            script += &node.map_or(line.to_owned(), |it| {
                format!("/lab/on {} {}", it.name, line.replace("NODE_NAME", it.name))
            });
            script.push('\n');
        }
    }
    assert!(script.lines().count() > 1, "{heading} has no commands");
    let output = cmd("bash -exc").arg(script).run();
    println!("--- {heading}\n{output}");
    output
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn the_blocks_for_installing_the_runbooks_and_uninstalling_run_as_they_are_written() {
        crate::init::begin();
        let (image, clouds) = (cmd("/lab/import").run(), fs::read_to_string("/data/clouds.yaml").unwrap());
        fs::create_dir(HOME).unwrap();
        fs::write(format!("{HOME}/clouds.yaml"), clouds.replace("empty:", "mycloud:")).unwrap();
        for (node, name) in NODES.into_iter().flat_map(|node| IMAGES.map(|name| (node, name))) {
            node.cmd(&format!("ctr -n k8s.io images tag {image} {name}")).run();
        }
        let nothing = kuryr("status").outcome();
        assert!(!nothing.success && nothing.stdout.contains("not installed"), "{nothing:?}");

        run("install", "Bare metal");
        assert_eq!(IPAM_PORT.pods().len(), 2, "two nodes have room for `ha`");
        let namespace = Namespace::lasting();
        namespace.start("first", NODE1).serves();

        let path = format!("{HOME}/kuryr/kustomization.yaml");
        fs::write(&path, fs::read_to_string(&path).unwrap() + "# mine\n").unwrap();
        run("operating", "Upgrading");
        assert!(
            WORKLOADS
                .iter()
                .flat_map(|it| it.pods())
                .all(|pod| pod.object()["spec"]["containers"][0]["image"] == IMAGES[1])
        );

        run("operating", "Rotating the credential");
        let login = format!("env -C {HOME} -i PATH={} openstack --os-cloud mycloud", env("PATH"));
        assert_eq!(cmd(&login).words("application credential list -f value -c Name").run(), "kuryr-2");

        cmd("/lab/etcd save").run();
        cmd("/lab/etcd restore").run();
        for node in NODES {
            node.restart_kubelet();
            eventually("kubelet is back", || {
                kubectl(&format!("get --raw {}/proxy/healthz", node.path())).attempt()
            });
        }
        run("operating", "After restoring etcd");

        let used = neutron::ports(&format!("project_id={}", env("LAB_TENANT_A"))).len();
        neutron::update("quota", &env("LAB_TENANT_A"), json!({"port": used}));
        let starved = Namespace::lasting();
        // One of them gets the idle port of a spare network.
        let pods = ["first", "second"].map(|name| starved.start(name, NODE1));
        eventually("status names the quota", || {
            such_that(kuryr("status").outcome().stdout.to_lowercase(), |it| it.contains("quota"))
        });
        run("operating", "A full quota");
        pods.iter().for_each(|pod| _ = pod.serves());

        [&namespace, &starved].iter().for_each(|it| it.delete());
        [&namespace, &starved].iter().for_each(|it| it.await_gone());
        let said = run("cluster", "Uninstalling");
        assert!(said.contains("`kuryr purge` removes them"));
        let left = neutron::list("network", &format!("project_id={}", env("LAB_TENANT_A")));
        assert_eq!(Vec::from_iter(left.iter().map(|it| it["name"].text())), [""; 0]);
        assert!(!kubectl("get crds,namespaces,clusterroles -o name").run().contains("kuryr"));
    }
}

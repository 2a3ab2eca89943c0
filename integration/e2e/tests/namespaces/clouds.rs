//! What differs between releases of OpenStack. `integration/matrix older-cloud` runs this under the older one.

use kuryr_integration::{
    Json, Lab, doctor,
    node::NODE1,
    wait::{eventually, such_that},
};
use serde_json::json;

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn what_the_cloud_s_release_would_ignore_is_named_and_nothing_else_is() {
        let is_older = std::path::Path::new("/older").exists();
        let lab = Lab::with_settings(&["policy.peers=address_groups"]);
        lab.backend("a", NODE1).serves();
        let web = lab.service("web").public().with("sessionAffinity", json!("ClientIP")).create();
        let spec = json!({"podSelector": {}, "ingress": [{"from": [{"podSelector": {}}]}]});
        let policy = lab.home().enforce("own", spec);
        let tree = web.converges(&["TCP:80 a:7001"]);
        let pool = kuryr_integration::octavia::get("pool", tree.pools().next().unwrap()["id"].text());
        assert_eq!(pool["session_persistence"].is_null(), is_older);
        assert_eq!(doctor::with("").find("extensions", "Warning", "address group").is_ok(), is_older);
        eventually("the policy is warned under the older one alone", || {
            such_that(policy.warnings(), |all| {
                json!(all).to_string().contains("KuryrPolicyMayBeOpen") == is_older
            })
        });
        if is_older {
            web.warns("KuryrUnsupported", &["sessionAffinity"]);
        }
    }
}

use std::sync::Once;

use super::http::{Request, Response};

/// Offers Keystone at `http://CONTROL/identity`, as DevStack's web server does, until the process ends.
pub fn serve_keystone_under_identity() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        super::serve(super::listen(80), |client| {
            let mut request = Request::read(&client)?;
            let Some(rest) = request.path.strip_prefix("/identity") else {
                return Response::error(404).send(&client);
            };
            request.path = format!("/{}", rest.trim_start_matches('/'));
            let mut response = request.forward(5000)?;
            let root = format!("http://{}/", request.header("host"));
            response.replace(&root, &format!("{root}identity/"));
            response.send(&client)
        });
    });
}

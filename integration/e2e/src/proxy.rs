//! Servers that stand between Kuryr and what it calls, to watch the calls and to make them fail.

mod api_server;
mod http;
mod keystone;
mod neutron;
mod nova;
mod octavia;

use std::{
    io,
    net::{TcpListener, TcpStream},
    sync::Arc,
    thread,
};

pub use api_server::ApiProxy;
pub use keystone::serve_keystone_under_identity;
pub use neutron::{Call, Faults, NeutronProxy};
pub use nova::FakeNova;
pub use octavia::{OctaviaFaults, OctaviaProxy};

use crate::env;

/// Listens on the control host's address.
pub(crate) fn listen(port: u16) -> TcpListener {
    TcpListener::bind((env("CONTROL"), port))
        .unwrap_or_else(|error| panic!("cannot listen on {port}: {error}"))
}

fn connect(port: u16) -> io::Result<TcpStream> {
    let stream = TcpStream::connect((env("CONTROL"), port))?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// Gives each connection a thread. An error only closes that connection, as the client then sees.
fn serve(listener: TcpListener, handle: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static) {
    let handle = Arc::new(handle);
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let handle = handle.clone();
            thread::spawn(move || client.set_nodelay(true).and_then(|()| handle(client)));
        }
    });
}

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
};

use parking_lot::Mutex;

struct Connection {
    client: TcpStream,
    server: TcpStream,
    swallowed: AtomicBool,
}

/// A TCP proxy before the API server.
#[derive(Clone, Default)]
pub struct ApiProxy(Arc<Mutex<Vec<Weak<Connection>>>>);

impl ApiProxy {
    pub(crate) fn start(listener: TcpListener) -> Self {
        let proxy = Self::default();
        let connections = proxy.0.clone();
        super::serve(listener, move |client| {
            let it = Arc::new(Connection { client, server: super::connect(6443)?, swallowed: false.into() });
            connections.lock().push(Arc::downgrade(&it));
            thread::scope(|scope| {
                scope.spawn(|| {
                    it.relay(&it.server, &it.client);
                    if !it.swallowed.load(SeqCst) {
                        let _ = it.client.shutdown(Shutdown::Both);
                    }
                });
                it.relay(&it.client, &it.server);
                it.server.shutdown(Shutdown::Both)
            })
        });
        proxy
    }

    fn open(&self) -> Vec<Arc<Connection>> {
        self.0.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Every open connection stays open and carries nothing more, not even its end. New ones work.
    pub fn black_hole(&self) {
        self.open().iter().for_each(|connection| connection.swallowed.store(true, SeqCst));
    }

    /// Closes the swallowed connections that clients still keep in their pools.
    pub(crate) fn heal(&self) {
        for connection in self.open().iter().filter(|connection| connection.swallowed.load(SeqCst)) {
            let _ = connection.client.shutdown(Shutdown::Both);
        }
    }
}

impl Connection {
    fn relay(&self, mut from: &TcpStream, mut to: &TcpStream) {
        let mut buffer = [0; 16 * 1024];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            if !self.swallowed.load(SeqCst) && to.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
    }
}

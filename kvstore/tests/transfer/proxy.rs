//! Stands between a client and a real server, and does harm at a chosen byte of each connection.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread,
    time::Duration,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Harm {
    /// Hangs up.
    Cut,
    /// Flips a bit.
    Flip,
    /// Holds the rest back until it is healed.
    Stall,
    /// Lets the rest through a byte at a time, until it is healed.
    Trickle,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Toward {
    Client,
    Server,
}

#[derive(Default)]
struct State {
    healed: AtomicBool,
    closed: AtomicBool,
    harmed: AtomicUsize,
}

pub struct Proxy {
    pub address: String,
    state: Arc<State>,
}

impl Proxy {
    pub fn start(server: &str, toward: Toward, at_byte: u64, harm: Harm) -> Self {
        Self::in_turn(&[server], toward, at_byte, harm)
    }

    /// Each new connection goes to the next of `servers`.
    pub fn in_turn(servers: &[&str], toward: Toward, at_byte: u64, harm: Harm) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy =
            Self { address: listener.local_addr().unwrap().to_string(), state: Arc::default() };
        let servers: Vec<_> = servers.iter().map(ToString::to_string).collect();
        let state = proxy.state.clone();
        thread::spawn(move || {
            let clients = listener.incoming().take_while(|_| !state.closed.load(Ordering::SeqCst));
            for (client, server) in clients.zip(servers.iter().cycle()) {
                let (Ok(client), Ok(server)) = (client, TcpStream::connect(server)) else {
                    continue;
                };
                let (client, server) = (Arc::new(client), Arc::new(server));
                let ways = [
                    (Toward::Server, client.clone(), server.clone()),
                    (Toward::Client, server, client),
                ];
                for (way, from, to) in ways {
                    let (state, at_byte) =
                        (state.clone(), if way == toward { at_byte } else { u64::MAX });
                    thread::spawn(move || {
                        let _ = state.forward(&from, &to, at_byte, harm);
                        let _ = to.shutdown(Shutdown::Both);
                    });
                }
            }
        });
        proxy
    }

    /// How many connections have reached the chosen byte.
    pub fn harmed(&self) -> usize {
        self.state.harmed.load(Ordering::SeqCst)
    }

    pub fn heal(&self) {
        self.state.healed.store(true, Ordering::SeqCst);
    }
}

impl State {
    fn forward(
        &self,
        mut from: &TcpStream,
        mut to: &TcpStream,
        at_byte: u64,
        harm: Harm,
    ) -> io::Result<()> {
        to.set_nodelay(true)?;
        copy(from.take(at_byte), to)?;
        let mut byte = [0];
        from.read_exact(&mut byte)?;
        self.harmed.fetch_add(1, Ordering::SeqCst);
        while !self.healed.load(Ordering::SeqCst) {
            match harm {
                Harm::Cut => return Ok(()),
                Harm::Flip => {
                    byte[0] ^= 1;
                    break;
                }
                Harm::Stall => {}
                Harm::Trickle => to.write_all(&byte).and_then(|()| from.read_exact(&mut byte))?,
            }
            thread::sleep(Duration::from_millis(5));
        }
        to.write_all(&byte)?;
        copy(from, to)
    }
}

/// Unlike `io::copy`, it never splices, which holds small writes back.
fn copy(mut from: impl Read, mut to: &TcpStream) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            length => to.write_all(&buffer[..length])?,
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.heal();
        self.state.closed.store(true, Ordering::SeqCst);
        let _ = TcpStream::connect(&self.address);
    }
}

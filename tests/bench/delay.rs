//! A TCP proxy on loopback that adds a round-trip time and does not limit the rate.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

const CHUNK_BYTES: usize = 64 << 10;
const CHUNKS_IN_FLIGHT: usize = 1024;

/// Returns a port that leads to `port` for as long as this program runs.
pub fn proxy(port: u16, round_trip: Duration) -> u16 {
    let listener = TcpListener::bind(("127.0.0.1", 0)).expect("listen on a free port");
    let own_port = listener.local_addr().expect("an address").port();
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            // A part that is still starting refuses; the caller sees a closed connection and tries again.
            if let Ok(far) = TcpStream::connect(("127.0.0.1", port)) {
                forward(&near, &far, round_trip / 2);
                forward(&far, &near, round_trip / 2);
            }
        }
    });
    own_port
}

fn forward(from: &TcpStream, to: &TcpStream, delay: Duration) {
    let [mut from, mut to] = [from, to].map(|stream| stream.try_clone().expect("share a socket"));
    to.set_nodelay(true).expect("turn off Nagle's algorithm");
    let (sender, in_flight) = mpsc::sync_channel(CHUNKS_IN_FLIGHT);
    thread::spawn(move || {
        let mut buffer = vec![0; CHUNK_BYTES];
        while let Ok(length @ 1..) = from.read(&mut buffer)
            && sender.send((Instant::now() + delay, buffer[..length].to_vec())).is_ok()
        {}
    });
    thread::spawn(move || {
        for (due, bytes) in in_flight {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            if to.write_all(&bytes).is_err() {
                break;
            }
        }
        // Fails only if the other end has gone already.
        let _ = to.shutdown(Shutdown::Both);
    });
}

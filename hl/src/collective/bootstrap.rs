//! How the processes of a job find each other: rank 0 listens on a TCP port, and hands NCCL's id to the others once
//! all of them have connected.
//!
//! A rank sends [`HELLO`], its number and the job's size. The answer is [`GRANTED`] and the id, or [`REFUSED`] and the
//! reason, and ends with the connection. Whatever else reaches the port is dropped.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind::WouldBlock, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use super::rendezvous::{Member, absence};
use crate::placement::Address;
use crate::{Result, error};

const HELLO: &[u8] = b"hotloop?";
const GRANTED: &[u8] = b"hotloop+";
const REFUSED: &[u8] = b"hotloop-";
const GREETING_LEN: usize = HELLO.len() + 2 * size_of::<u32>();
const LONGEST_ANSWER: u64 = 4096;
/// Of more connections that have not greeted yet, the oldest are dropped. A rank among them tries again.
const MOST_SILENT: usize = 128;
const TICK: Duration = Duration::from_millis(5);
/// An address that drops packets must not keep a rank from the name's other addresses.
const CONNECT_LIMIT: Duration = Duration::from_secs(5);

/// Rank 0's part: waits for all other ranks, and sends them `id`.
pub(super) fn serve(address: &Address, &Member { ranks, limit, .. }: &Member, id: &[u8]) -> Result<()> {
    let (listeners, began) = (listen(address)?, Instant::now());
    let (mut silent, mut arrived) = (VecDeque::new(), BTreeMap::new());
    let failure = loop {
        for listener in &listeners {
            let fresh = listener.incoming().take(MOST_SILENT).map_while(Result::ok);
            silent.extend(fresh.filter(|stream| stream.set_nonblocking(true).is_ok()));
        }
        for stream in std::mem::take(&mut silent) {
            match greeting(&stream) {
                Err(cause) if cause.kind() == WouldBlock => silent.push_back(stream),
                Err(_) => {}
                Ok([rank, size]) if size != ranks || !(1..ranks).contains(&rank) => {
                    refuse(&stream, &format!("its job has {ranks} ranks, and this is rank {rank} of {size}"));
                }
                Ok([rank, _]) if arrived.get(&rank).is_some_and(is_open) => {
                    refuse(&stream, &format!("another process has joined its job as rank {rank}"));
                }
                Ok([rank, _]) => _ = arrived.insert(rank, stream),
            }
        }
        silent.drain(..silent.len().saturating_sub(MOST_SILENT));
        if arrived.len() + 1 == ranks {
            arrived.retain(|_, stream| is_open(stream));
        }
        if arrived.len() + 1 == ranks {
            break None;
        }
        if began.elapsed() >= limit {
            break Some(absence((1..ranks).filter(|rank| !arrived.contains_key(rank)), limit));
        }
        std::thread::sleep(TICK);
    };
    // First, since NCCL takes this port over where `NCCL_COMM_ID` names it.
    drop(listeners);
    for mut stream in arrived.values() {
        match &failure {
            Some(error) => refuse(stream, error.message()),
            // A rank that has gone by now is missed when NCCL starts.
            None => _ = stream.write_all(&[GRANTED, id].concat()),
        }
    }
    failure.map_or(Ok(()), Err)
}

/// A machine's name may mean something else to itself than to the others, as 127.0.1.1 does on Debian. So rank 0
/// listens on every interface, unless the address says that all ranks are on its machine.
fn listen(address @ Address { host, port }: &Address) -> Result<Vec<TcpListener>> {
    let bind = |place: SocketAddr| {
        let listener = TcpListener::bind(place)?;
        listener.set_nonblocking(true).map(|()| listener)
    };
    let bind_all = || -> io::Result<Vec<TcpListener>> {
        let places = if host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()) {
            Vec::from_iter((host.as_str(), *port).to_socket_addrs()?)
        } else {
            // The first takes both families on most systems, and the second then fails.
            vec![(Ipv6Addr::UNSPECIFIED, *port).into(), (Ipv4Addr::UNSPECIFIED, *port).into()]
        };
        let (bound, failed): (Vec<_>, Vec<_>) = places.into_iter().map(bind).partition(Result::is_ok);
        if bound.is_empty() { failed.into_iter().rev().collect() } else { bound.into_iter().collect() }
    };
    bind_all().map_err(|cause| error!(Unavailable, "rank 0 cannot listen at {address}: {cause}"))
}

/// The rank and the size that `stream` has sent. `WouldBlock` means that they may yet come.
fn greeting(mut stream: &TcpStream) -> io::Result<[usize; 2]> {
    let mut bytes = [0; GREETING_LEN];
    match stream.peek(&mut bytes)? {
        GREETING_LEN if bytes.starts_with(HELLO) => stream.read_exact(&mut bytes)?,
        1..GREETING_LEN => return Err(WouldBlock.into()),
        _ => return Err(io::ErrorKind::InvalidData.into()),
    }
    let numbers = bytes[HELLO.len()..].as_chunks().0;
    Ok([0, 1].map(|at| u32::from_le_bytes(numbers[at]) as usize))
}

fn is_open(stream: &TcpStream) -> bool {
    stream.peek(&mut [0]).is_err_and(|cause| cause.kind() == WouldBlock)
}

fn refuse(mut stream: &TcpStream, reason: &str) {
    let _ = stream.write_all(&[REFUSED, reason.as_bytes()].concat());
}

/// The part of each other rank: asks for the id, which has `len` bytes, until rank 0 is there.
pub(super) fn fetch(address: &Address, member: &Member, len: usize) -> Result<Vec<u8>> {
    let (began, limit) = (Instant::now(), member.limit);
    loop {
        let obstacle = match ask(address, member, began) {
            Ok(answer) => match (answer.strip_prefix(GRANTED), answer.strip_prefix(REFUSED)) {
                (Some(id), _) if id.len() == len => return Ok(id.to_vec()),
                (_, Some(reason)) => {
                    let reason = String::from_utf8_lossy(reason).replace(char::is_control, " ");
                    return Err(error!(Peer, "rank 0 at {address} says: {reason}"));
                }
                _ => "what listens there is not rank 0".to_owned(),
            },
            Err(cause) if cause.kind() == WouldBlock => {
                "the port is open, so a third rank is missing, or another program has it".to_owned()
            }
            Err(cause) => cause.to_string(),
        };
        std::thread::sleep((began.elapsed() / 16).clamp(TICK, Duration::from_secs(1)));
        if began.elapsed() >= limit {
            let seconds = limit.as_secs_f64();
            return Err(error!(Peer, "rank 0 did not answer at {address} within {seconds} s: {obstacle}"));
        }
    }
}

/// The name is resolved each time, since it may appear only when rank 0's machine does.
fn ask(
    address: &Address,
    &Member { rank, ranks, limit, .. }: &Member,
    began: Instant,
) -> io::Result<Vec<u8>> {
    let left = || limit.saturating_sub(began.elapsed()).max(TICK);
    let mut connected = Err(io::ErrorKind::AddrNotAvailable.into());
    for place in (address.host.as_str(), address.port).to_socket_addrs()? {
        connected = connected.or_else(|_| TcpStream::connect_timeout(&place, left().min(CONNECT_LIMIT)));
    }
    let (mut stream, mut answer) = (connected?, Vec::new());
    // TCP can connect a socket to itself, when it happens to be given the port that nobody listens on yet.
    if stream.local_addr()? == stream.peer_addr()? {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    stream.write_all(&[HELLO, &(rank as u32).to_le_bytes(), &(ranks as u32).to_le_bytes()].concat())?;
    stream.set_read_timeout(Some(left()))?;
    stream.take(LONGEST_ANSWER).read_to_end(&mut answer)?;
    Ok(answer)
}

//! Stands in front of a real server, and makes the faults that the server cannot be asked for.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
};

use serde_json::Value;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The client gets this status, and the server never sees the request.
    Refuse(u16),
    /// The server carries it out, and the client gets a 500.
    FailAfter,
    /// The server carries it out, and the connection ends.
    LoseReply,
}

fn exchange(server: &str, request: &[u8]) -> Vec<u8> {
    let host = server.trim_start_matches("http://").split('/').next().unwrap();
    let (mut stream, mut reply) = (TcpStream::connect(host).unwrap(), Vec::new());
    let _ = stream.write_all(request);
    let _ = stream.read_to_end(&mut reply);
    reply
}

#[track_caller]
pub fn request(server: &str, method: &str, path: &str, body: &Value) -> Value {
    let body = if body.is_null() { String::new() } else { body.to_string() };
    let head = format!("{method} {path} HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {}", body.len());
    let reply = String::from_utf8(exchange(server, format!("{head}\r\n\r\n{body}").as_bytes())).unwrap();
    assert!(reply.starts_with("HTTP/1.1 2"), "{reply}");
    serde_json::from_str(reply.split_once("\r\n\r\n").unwrap().1).unwrap_or_default()
}

pub struct Proxy {
    pub address: String,
    /// The first line of each request.
    pub log: Arc<Mutex<Vec<String>>>,
}

fn serve(mut client: TcpStream, server: &str, plan: &dyn Fn(&str) -> Option<Fault>) -> std::io::Result<()> {
    let mut reader = BufReader::new(client.try_clone()?);
    let head: Vec<_> = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body)?;
    let Some(first) = head.first() else { return Ok(()) };
    let fault = plan(first);
    let request = [format!("{}\r\nConnection: close\r\n\r\n", head.join("\r\n")).as_bytes(), &body].concat();
    let failure = |status: u16| {
        format!("HTTP/1.1 {status} Fault\r\nETag: \"0\"\r\nContent-Length: 0\r\nConnection: close\r\n\r\n").into_bytes()
    };
    let reply = match fault {
        Some(Fault::Refuse(status)) => failure(status),
        _ => exchange(server, &request),
    };
    match fault {
        Some(Fault::FailAfter) => client.write_all(&failure(500)),
        Some(Fault::LoseReply) => Ok(()),
        _ => client.write_all(&reply),
    }
}

impl Proxy {
    /// `plan` gets each request's number and first line.
    pub fn new(server: String, plan: impl Fn(usize, &str) -> Option<Fault> + Send + Sync + 'static) -> Self {
        let (listener, log) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(Vec::new())));
        let proxy = Self { address: format!("http://{}", listener.local_addr().unwrap()), log: Arc::clone(&log) };
        let plan = Arc::new(move |line: &str| {
            let mut log = log.lock().unwrap();
            log.push(line.to_owned());
            plan(log.len(), line)
        });
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (server, plan) = (server.clone(), Arc::clone(&plan));
                std::thread::spawn(move || serve(client, &server, &*plan));
            }
        });
        proxy
    }

    pub fn count(&self, part: &str) -> usize {
        self.log.lock().unwrap().iter().filter(|line| line.contains(part)).count()
    }
}

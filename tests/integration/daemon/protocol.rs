//! The Postgres protocol byte by byte, and through `--connect`.

use std::{
    io::{Read, Write},
    net::TcpStream,
    process::Stdio,
};

use serde_json::json;

use super::harness::{Daemon, connect};
use crate::support::*;

const ENDLESS: &[u8] = b"SELECT sum(value) FROM generate_series(1, 1000000000000000)\0";

fn message(kind: &[u8], body: &[u8]) -> Vec<u8> {
    [kind, &(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

struct Raw(TcpStream);

impl Raw {
    /// With its welcome.
    fn open(daemon: &Daemon) -> (Self, String) {
        let mut raw = Self(connect(&daemon.sql_address));
        let welcome = raw.say(&message(b"", b"\0\x03\0\0user\0u\0\0"));
        (raw, welcome)
    }

    fn send(&mut self, bytes: &[u8]) {
        let _ = self.0.write_all(bytes);
    }

    /// Each reply as its kind and its body, up to the one that says that the server is ready, or to the end.
    fn say(&mut self, bytes: &[u8]) -> String {
        self.send(bytes);
        let (mut replies, mut head) = (String::new(), [0; 5]);
        while head[0] != b'Z' && self.0.read_exact(&mut head).is_ok() {
            let mut body = vec![0; u32::from_be_bytes(head[1..].try_into().unwrap()) as usize - 4];
            self.0.read_exact(&mut body).unwrap();
            replies += &format!("<{}>{}", head[0] as char, String::from_utf8_lossy(&body));
        }
        assert!(!replies.contains("internal error"), "{replies}");
        replies
    }
}

#[test]
fn malformed_messages_end_only_their_own_connection() {
    let project = Project::new();
    let daemon = project.serve();
    let mut bystander = Raw::open(&daemon).0;
    for greeting in [
        &b"GET / HTTP/1.1\r\n\r\n"[..],
        b"\xff\xff\xff\xff",
        b"\0\0\0\0",
        &message(b"", b"\0\x02\0\0"),
        &message(b"", b"\x04\xd2\x16\x2e"),
    ] {
        assert!(!Raw(connect(&daemon.sql_address)).say(greeting).contains("<Z>"));
    }
    for bytes in [
        &b"Q\x7f\xff\xff\xff"[..],
        b"Q\0\0\0\x01",
        &message(b"Q", b"no end"),
        &message(b"?", b""),
        &message(b"B", b"\0\0\xff\xff"),
        &message(b"d", b""),
    ] {
        assert_mentions(&Raw::open(&daemon).0.say(bytes), &["FATAL"]);
    }
    let (mut dice, sync) = (Dice(6), message(b"S", b""));
    let sound: [(&[u8], &[u8]); 4] = [
        (b"P", b"\0SELECT $1\0\0\x01\0\0\x06\xa4"),
        (b"B", b"\0\0\0\x01\0\x01\0\x01\0\0\0\x0a\0\x01\0\0\0\0\0\0\0\x07\0\0"),
        (b"D", b"P\0"),
        (b"E", b"\0\0\0\0\0"),
    ];
    assert_mentions(
        &bystander.say(&[sound.map(|(kind, body)| message(kind, body)).concat(), sync.clone()].concat()),
        &["\x017<C>SELECT 1"],
    );
    for _ in 0..200 {
        let mut bodies = sound.map(|(kind, body)| (kind, body.to_vec()));
        let body = &mut bodies[dice.below(4) as usize].1;
        let at = dice.below(body.len() as u64) as usize;
        if dice.below(3) == 0 {
            body.truncate(at)
        } else {
            body[at] = dice.below(256) as u8
        }
        let replies = Raw::open(&daemon)
            .0
            .say(&[bodies.map(|(kind, body)| message(kind, &body)).concat(), sync.clone()].concat());
        assert!(replies.contains("<Z>") || replies.contains("FATAL"), "{replies}");
    }
    assert_mentions(&bystander.say(&message(b"Q", b"SELECT '\xff'\0")), &["is not UTF-8", "<Z>"]);
    assert_mentions(&bystander.say(&message(b"Q", b" ;\0")), &["<I><Z>"]);
    let several =
        [message(b"P", b"\0SELECT 1; SELECT 2\0\0\0"), message(b"D", b"S\0"), message(b"E", b"\0\0\0\0\0"), sync];
    assert_eq!(bystander.say(&several.concat()).matches("<E>").count(), 1, "all after a failure is passed over");
    let deep = format!("SELECT {}1{}\0", "(".repeat(100_000), ")".repeat(100_000));
    assert_mentions(&bystander.say(&message(b"Q", deep.as_bytes())), &["nests too deeply"]);
}

#[test]
fn crowds_and_slow_or_vanished_clients_harm_no_one() {
    let project = Project::new();
    let daemon = project.serve_by(&mut project.serve_command(&["--max-connections", "3"]));
    let [mut slow, mut vanishing, mut bystander] = [(); 3].map(|()| Raw::open(&daemon).0);
    slow.send(&message(b"Q", b"SELECT * FROM generate_series(1, 1000000000000000)\0"));
    assert_eq!(slow.0.read(&mut [0]).unwrap(), 1, "rows come before the end");
    vanishing.send(&message(b"Q", ENDLESS));
    let _silent: Vec<_> = (0..300).map(|_| connect(&daemon.sql_address)).collect();
    assert_mentions(&Raw::open(&daemon).1, &["53300", "--max-connections"]);
    assert_mentions(&bystander.say(&message(b"Q", b"SELECT 6 * 7\0")), &["42"]);

    drop(vanishing);
    eventually(|| daemon.get("/metrics").contains("freshet_sql_connections 2"));
    let mut busy = Raw::open(&daemon).0;
    busy.send(&message(b"Q", ENDLESS));
    eventually(|| daemon.get("/metrics").contains("freshet_statements_total 4"));
    daemon.live.stop();
    assert_mentions(&(busy.say(b"") + &bystander.say(b"")).replacen("57P01", "first", 1), &["first", "57P01"]);
}

#[test]
fn connect_prints_just_what_a_local_run_does() {
    let project = Project::new();
    let daemon = project.serve();
    let values = r#"SELECT 1 AS a, 1e300 AS b, CAST('NaN' AS DOUBLE) AS c, CAST(1.5 AS DECIMAL(38, 20)) AS d, '' AS `e "e"`, 'null' AS f, NULL AS g,
        X'00ff' AS h, CAST('2026-01-01 10:00:00' AS TIMESTAMP_LTZ) AS i, ARRAY[named_struct('a', 'é')] AS j, true AS k, SESSION_CONFIGS()['dt.args.x'] AS l;
        SELECT 1 AS none WHERE false; SELECT * FROM generate_series(1, 3000); SET 'parallelism.default' = 1; SELECT nothing; SELECT 2"#;
    for format in ["table", "csv", "json"] {
        let arguments = ["sql", "--format", format, "--set", r"dt.args.x=a \b", "-e", values];
        let (local, remote) =
            (project.call(&arguments), project.call(&[&arguments[..], &["--connect", &daemon.url()]].concat()));
        assert_mentions(&local.out, &["3000"]);
        assert_eq!((remote.code, remote.out, remote.err), (Some(1), local.out, local.err));
    }
    assert_mentions(&project.call(&["sql", "--connect", "mysql://x", "-e", ""]).err, &["postgres://"]);
}

#[test]
fn a_connected_file_starts_a_pipeline_and_an_interrupt_cancels() {
    let project = Project::new();
    project.write(EVENTS, numbered(0..2));
    project.write("jobs/a.sql", sync("").replace("'src'", "'../src'"));
    let daemon = project.serve();
    assert_eq!(project.call(&["sql", "--connect", &daemon.url(), "-f", "jobs/a.sql"]).code, Some(0));
    project.append(EVENTS, numbered(2..3));
    daemon.comes_to("SELECT count(*) FROM t", json!([[3]]));

    let endless = format!("CREATE TABLE started (a INT); {}", str::from_utf8(&ENDLESS[..ENDLESS.len() - 1]).unwrap());
    let mut client =
        project.spawn(project.command(&["sql", "--connect", &daemon.url(), "-e", &endless]).stdout(Stdio::null()));
    daemon.counts("started", 0);
    client.signal("INT");
    assert_eq!(client.exit_code(), Some(1));
    client.says("canceling statement");
}

#[test]
fn completions_name_the_commands_and_flags() {
    for shell in ["bash", "zsh", "fish"] {
        assert_mentions(&Project::new().call(&["completions", shell]).out, &["serve", "allow-path"]);
    }
}

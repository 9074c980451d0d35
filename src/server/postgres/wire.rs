//! Messages in and out, within bounds of size and time.

use bytes::BytesMut;
use freshet_api::{Error, options::units::show_size};
use pgwire::messages::{
    DecodeContext, PgWireBackendMessage as Reply, PgWireFrontendMessage as Request, ProtocolVersion,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::failure::{Failure, Fallible, OVER_LIMIT};
use crate::server::door::{STALL, Stream};

/// How much is gathered before it is sent, and read ahead while a statement runs.
const BUFFER: usize = 64 << 10;

pub struct Wire {
    stream: Box<dyn Stream>,
    input: BytesMut,
    output: BytesMut,
    /// Set once the client has gone or stalled, after which nothing more is sent.
    is_broken: bool,
}

impl Wire {
    pub fn new(stream: Box<dyn Stream>) -> Self {
        Self { stream, input: BytesMut::new(), output: BytesMut::new(), is_broken: false }
    }

    fn lost(&mut self) -> Failure {
        self.is_broken = true;
        Failure::malformed("it has gone")
    }

    async fn read_more(&mut self) -> Fallible {
        self.input.reserve(BUFFER / 8);
        match self.stream.read_buf(&mut self.input).await {
            Ok(1..) => Ok(()),
            _ => Err(self.lost()),
        }
    }

    /// The next message, which may have `largest` bytes. An inner error is that of a message which was read whole.
    pub async fn receive(&mut self, largest: usize) -> Fallible<Result<Request, (u8, Error)>> {
        let size = loop {
            let size = self.input.get(1..).and_then(<[u8]>::first_chunk).map(|size| u32::from_be_bytes(*size) as usize);
            match size {
                Some(size) if size > largest => {
                    let error = Error::new(format!("a message may have {} at most", show_size(largest)));
                    return Err(Failure::fatal(OVER_LIMIT, error.hint("send fewer statements at a time")));
                }
                Some(size) if self.input.len() > size => break size.max(4) + 1,
                _ if self.input.is_empty() => self.read_more().await?,
                _ => tokio::time::timeout(STALL, self.read_more())
                    .await
                    .map_err(|_| Failure::malformed("a message is unfinished"))??,
            }
        };
        let mut message = self.input.split_to(size);
        if size > BUFFER {
            self.input = BytesMut::from(&self.input[..]);
        }
        // `pgwire` would put other characters in the place of bad ones.
        let texts = match message[0] {
            b'Q' => 1,
            b'P' => 2,
            _ => 0,
        };
        let mut strings = message[5..].split_inclusive(|byte| *byte == 0).take(texts);
        if strings.clone().filter(|text| text.ends_with(&[0])).count() < texts {
            return Err(Failure::malformed("a string has no end"));
        } else if strings.any(|text| str::from_utf8(text).is_err()) {
            return Ok(Err((
                message[0],
                Error::new("the statement is not UTF-8").hint("set the client's encoding to UTF8"),
            )));
        }
        let mut context = DecodeContext::new(ProtocolVersion::PROTOCOL3_0);
        (context.awaiting_frontend_ssl, context.awaiting_frontend_startup) = (false, false);
        let request = Request::decode(&mut message, &context).map_err(Failure::malformed)?;
        request.map(Ok).ok_or_else(|| Failure::malformed("a message is cut short"))
    }

    /// Returns if the client goes away. What it sends meanwhile is kept.
    pub async fn vanished(&mut self) -> Failure {
        while self.input.len() < BUFFER {
            if let Err(failure) = self.read_more().await {
                return failure;
            }
        }
        std::future::pending().await
    }

    pub fn queue(&mut self, reply: Reply) -> Fallible {
        let start = self.output.len();
        reply.encode(&mut self.output).map_err(|cause| {
            self.output.truncate(start);
            Failure::new(OVER_LIMIT, Error::new(format!("cannot send the answer: {cause}")))
        })
    }

    /// Waits while the client is behind, which is what holds a query back.
    pub async fn flush_if_full(&mut self) -> Fallible {
        if self.output.len() < BUFFER { Ok(()) } else { self.flush().await }
    }

    pub async fn flush(&mut self) -> Fallible {
        while !self.is_broken && !self.output.is_empty() {
            self.is_broken =
                !matches!(tokio::time::timeout(STALL, self.stream.write_buf(&mut self.output)).await, Ok(Ok(1..)));
        }
        if self.output.try_reclaim(4 * BUFFER) {
            self.output = BytesMut::new();
        }
        let is_sent = !self.is_broken && matches!(tokio::time::timeout(STALL, self.stream.flush()).await, Ok(Ok(())));
        if is_sent { Ok(()) } else { Err(self.lost()) }
    }

    /// Sends a last error, if there is one.
    pub async fn close(mut self, failure: Option<Failure>) {
        if let Some(failure) = failure {
            let fields = Failure { is_fatal: true, ..failure }.fields();
            let _ = self.queue(Reply::ErrorResponse(pgwire::messages::response::ErrorResponse::new(fields)));
        }
        let farewell = async {
            if self.flush().await.is_ok() && self.stream.shutdown().await.is_ok() {
                // Closing with input unread would reset the connection, and take the error with it.
                let _ = tokio::io::copy(&mut self.stream, &mut tokio::io::sink()).await;
            }
        };
        let _ = tokio::time::timeout(std::time::Duration::from_millis(500), farewell).await;
    }
}

//! Accepts HTTP connections. Their number, duration and size are limited, so that clients cannot exhaust the daemon.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::task::{JoinHandle, spawn_local};

use super::routes::respond;
use super::site::Site;
use super::token::Token;

const MAX_CONNECTIONS: usize = 64;
/// A connection carries one request, and has this long for all of it.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REQUEST_BYTES: usize = 64 << 10;

pub async fn serve(listener: TcpListener, site: Rc<Site>, token: Rc<Token>) {
    let mut connections: VecDeque<JoinHandle<()>> = VecDeque::new();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            // Out of descriptors, most likely.
            tokio::time::sleep(Duration::from_millis(200)).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        // The oldest is closed, so that idle clients cannot keep a health check out.
        if connections.len() >= MAX_CONNECTIONS
            && let Some(oldest) = connections.pop_front()
        {
            oldest.abort();
        }
        let site = site.clone();
        let token = token.clone();
        connections.push_back(spawn_local(async move {
            let service = service_fn(|request| async { Ok::<_, Infallible>(respond(&site, &token, request).await) });
            let mut http = http1::Builder::new();
            http.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST_BYTES);
            let _ =
                tokio::time::timeout(CONNECTION_TIMEOUT, http.serve_connection(TokioIo::new(socket), service)).await;
        }));
        // Lets an aborted connection close, and the scheduler run.
        tokio::task::yield_now().await;
    }
}

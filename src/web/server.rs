//! Accepts connections, of which no number and no slowness can cost more than a fixed amount.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::task::{JoinHandle, spawn_local};

use super::respond;
use super::site::Site;
use super::token::Token;

const MOST_CONNECTIONS: usize = 64;
/// A connection carries one request, and has this long for all of it.
const LIFETIME: Duration = Duration::from_secs(30);
const LARGEST_REQUEST: usize = 64 << 10;

pub async fn serve(listener: TcpListener, site: Rc<Site>, token: Rc<Token>) {
    let mut connections: VecDeque<JoinHandle<()>> = VecDeque::new();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            // Out of descriptors, most likely.
            tokio::time::sleep(Duration::from_millis(200)).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        // The oldest gives way, so that clients that say nothing cannot keep a health check out.
        if connections.len() >= MOST_CONNECTIONS {
            connections.pop_front().inspect(JoinHandle::abort);
        }
        let (site, token) = (site.clone(), token.clone());
        connections.push_back(spawn_local(async move {
            let service = service_fn(|request| async { Ok::<_, Infallible>(respond(&site, &token, request).await) });
            let mut http = http1::Builder::new();
            http.keep_alive(false).half_close(true).max_buf_size(LARGEST_REQUEST);
            let _ = tokio::time::timeout(LIFETIME, http.serve_connection(TokioIo::new(socket), service)).await;
        }));
        // Lets the connection that gave way close, and the scheduler have its turn.
        tokio::task::yield_now().await;
    }
}

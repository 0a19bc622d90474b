//! HTTP: the health check, metrics, and the status page with the data that it draws. Nothing here changes anything.
//!
//! Any local user can reach a loopback port, so all but `/health` and `/metrics` needs the token. It travels in the
//! link and in a header, never in a cookie, which a browser would hand to every other port of the host.

mod metrics;
mod page_data;
mod server;
mod site;
mod token;

use std::collections::HashMap;
use std::str::FromStr;

use anyhow::Result;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use jiff::{SignedDuration, Timestamp};

pub use server::serve;
pub use site::{DaemonView, Site};
pub use token::Token;

const TEXT: &str = "text/plain; charset=utf-8";
const JSON: &str = "application/json";

/// What the page asks to have drawn.
pub struct View {
    pub from: Timestamp,
    pub until: Timestamp,
    /// Only the jobs with this in their name, in lower case.
    pub filter: String,
    /// How many of those jobs to pass over.
    pub skip: usize,
}

struct Query(HashMap<String, String>);

impl Query {
    fn get<T: FromStr>(&self, name: &str) -> Result<Option<T>, String> {
        self.0.get(name).map(|text| text.parse().map_err(|_| format!("`{name}` is not valid\n"))).transpose()
    }

    fn view(&self) -> Result<View, String> {
        let until = self.get::<u32>("until")?.and_then(|second| Timestamp::from_second(second.into()).ok());
        let until = until.unwrap_or_else(Timestamp::now);
        let span = self.get::<u32>("span")?.unwrap_or(3600).clamp(1, 366 * 86_400);
        Ok(View {
            from: until - SignedDuration::from_secs(span.into()),
            until,
            filter: self.get::<String>("filter")?.unwrap_or_default().trim().to_lowercase(),
            skip: self.get("skip")?.unwrap_or(0),
        })
    }
}

async fn respond<B>(site: &Site, token: &Token, request: Request<B>) -> Response<String> {
    let query =
        Query(url::form_urlencoded::parse(request.uri().query().unwrap_or("").as_bytes()).into_owned().collect());
    let bearer =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let is_allowed = bearer.or(query.0.get("token").map(String::as_str)).is_some_and(|given| token.matches(given));
    let plain = |status, text: &str| Ok(reply(status, TEXT, text.into()));
    let ok = |kind| move |body| reply(StatusCode::OK, kind, body);
    let response = match request.uri().path() {
        _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
            let mut refusal = reply(StatusCode::METHOD_NOT_ALLOWED, TEXT, "this server only answers GET\n".into());
            refusal.headers_mut().insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
            Ok(refusal)
        }
        "/health" if site.is_healthy() => plain(StatusCode::OK, "ok\n"),
        "/health" => plain(StatusCode::SERVICE_UNAVAILABLE, "unhealthy; `solocron status` tells why\n"),
        "/metrics" => site.metrics().await.map(ok("text/plain; version=0.0.4; charset=utf-8")),
        _ if !is_allowed => {
            let mut refusal =
                reply(StatusCode::UNAUTHORIZED, TEXT, "open the link that `solocron status` prints\n".into());
            refusal.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            Ok(refusal)
        }
        "/" => page(),
        "/api/timeline" => match query.view() {
            Ok(view) => site.timeline(view).await.map(ok(JSON)),
            Err(error) => plain(StatusCode::BAD_REQUEST, &error),
        },
        "/api/run" => match query.get("id") {
            Ok(Some(run)) => match site.run(run).await {
                Ok(None) => plain(StatusCode::NOT_FOUND, "there is no such run, or it has expired\n"),
                found => found.map(Option::unwrap_or_default).map(ok(JSON)),
            },
            _ => plain(StatusCode::BAD_REQUEST, "`id` must be the id of a run\n"),
        },
        _ => plain(StatusCode::NOT_FOUND, "there is no such page\n"),
    };
    response.unwrap_or_else(|error| {
        let text = if is_allowed { format!("{error:#}\n") } else { "failed\n".into() };
        reply(StatusCode::INTERNAL_SERVER_ERROR, TEXT, text)
    })
}

fn reply(status: StatusCode, kind: &'static str, body: String) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

/// The page is one response that holds nothing of the jobs'. Its script fetches that, and sets it only as text.
fn page() -> Result<Response<String>> {
    let nonce = token::random()?;
    let html = include_str!("page.html")
        .replace("{nonce}", &nonce)
        .replace("/*style*/", include_str!("page.css"))
        .replace("/*script*/", include_str!("page.js"));
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; img-src data:; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    );
    let mut response = reply(StatusCode::OK, "text/html; charset=utf-8", html);
    response.headers_mut().insert(header::CONTENT_SECURITY_POLICY, policy.try_into()?);
    Ok(response)
}

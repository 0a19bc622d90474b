//! Checks a request's method and token, and routes it to what answers it.

use std::collections::HashMap;
use std::str::FromStr;

use anyhow::Result;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use jiff::{SignedDuration, Timestamp};

use super::page_data::TimelineQuery;
use super::site::Site;
use super::token::{self, Token};

const TEXT: &str = "text/plain; charset=utf-8";
const JSON: &str = "application/json";
const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";

/// The parameters after the `?`.
struct Query(HashMap<String, String>);

impl Query {
    fn parse(text: &str) -> Self {
        Self(url::form_urlencoded::parse(text.as_bytes()).into_owned().collect())
    }

    fn get<T: FromStr>(&self, name: &str) -> Result<Option<T>, String> {
        self.0.get(name).map(|text| text.parse().map_err(|_| format!("`{name}` is not valid\n"))).transpose()
    }

    fn timeline(&self) -> Result<TimelineQuery, String> {
        let until = self.get::<u32>("until")?.and_then(|second| Timestamp::from_second(second.into()).ok());
        let until = until.unwrap_or_else(Timestamp::now);
        let span = self.get::<u32>("span")?.unwrap_or(3600).clamp(1, 366 * 86_400);
        Ok(TimelineQuery {
            from: until - SignedDuration::from_secs(span.into()),
            until,
            filter: self.get::<String>("filter")?.unwrap_or_default().trim().to_lowercase(),
            skip: self.get("skip")?.unwrap_or(0),
        })
    }
}

pub async fn respond<B>(site: &Site, token: &Token, request: Request<B>) -> Response<String> {
    if ![Method::GET, Method::HEAD].contains(request.method()) {
        let mut response = text(StatusCode::METHOD_NOT_ALLOWED, "this server only answers GET\n");
        response.headers_mut().insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
        return response;
    }
    let query = Query::parse(request.uri().query().unwrap_or(""));
    let bearer =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let has_token = bearer.or(query.0.get("token").map(String::as_str)).is_some_and(|given| token.matches(given));
    match route(site, request.uri().path(), &query, has_token).await {
        Ok(response) => response,
        Err(error) if has_token => text(StatusCode::INTERNAL_SERVER_ERROR, &format!("{error:#}\n")),
        Err(_) => text(StatusCode::INTERNAL_SERVER_ERROR, "failed\n"),
    }
}

async fn route(site: &Site, path: &str, query: &Query, has_token: bool) -> Result<Response<String>> {
    Ok(match path {
        "/health" if site.is_healthy() => text(StatusCode::OK, "ok\n"),
        "/health" => text(StatusCode::SERVICE_UNAVAILABLE, "unhealthy; `solocron status` tells why\n"),
        "/ready" => readiness(site, has_token).await,
        "/metrics" => reply(StatusCode::OK, METRICS, site.metrics().await?),
        // Every path below needs the token.
        _ if !has_token => {
            let mut response = text(StatusCode::UNAUTHORIZED, "open the link that `solocron status` prints\n");
            response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            response
        }
        "/" => page()?,
        "/api/timeline" => match query.timeline() {
            Ok(timeline) => reply(StatusCode::OK, JSON, site.timeline(timeline).await?),
            Err(error) => text(StatusCode::BAD_REQUEST, &error),
        },
        "/api/run" => match query.get("id") {
            Ok(Some(run)) => match site.run(run).await? {
                Some(json) => reply(StatusCode::OK, JSON, json),
                None => text(StatusCode::NOT_FOUND, "there is no such run, or it has expired\n"),
            },
            _ => text(StatusCode::BAD_REQUEST, "`id` must be the id of a run\n"),
        },
        _ => text(StatusCode::NOT_FOUND, "there is no such page\n"),
    })
}

/// Without the token it names each kind of cause, but no file, variable or store.
async fn readiness(site: &Site, has_token: bool) -> Response<String> {
    let causes = site.unready().await;
    if causes.is_empty() {
        return text(StatusCode::OK, "ready\n");
    }
    let visible = causes.into_iter().map(|cause| if has_token { cause } else { cause.without_details() });
    let lines: Vec<String> = visible.flat_map(|cause| cause.lines()).collect();
    text(StatusCode::SERVICE_UNAVAILABLE, &(lines.join("\n") + "\n"))
}

fn text(status: StatusCode, body: &str) -> Response<String> {
    reply(status, TEXT, body.into())
}

fn reply(status: StatusCode, content_type: &'static str, body: String) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

/// The status page, with its style and script inline. It contains no job data: the script fetches that and inserts it
/// only as text, never as markup.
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

//! Serves the console's static files. They hold no data, so they need no password. The page gets its data over REST.

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// The Content-Security-Policy: only the console's own files run, and no other site may frame it.
const POLICY: &str =
    "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

macro_rules! files {
    ($($name:literal),*) => { [$((concat!("/console/", $name), include_str!(concat!("../../console/", $name)))),*] };
}

pub(super) fn router() -> Router {
    let files = files![
        "style.css",
        "app.js",
        "api.js",
        "dom.js",
        "chart.js",
        "result_chart.js",
        "statements.js",
        "vendor/uPlot.iife.min.js",
        "vendor/uPlot.min.css",
        "vendor/uPlot.LICENSE",
        "projections.js",
        "advice.js",
        "queries.js",
        "editor.js",
        "jobs.js",
        "tables.js"
    ];
    let all = files.into_iter().chain([("/", include_str!("../../console/index.html"))]);
    all.fold(Router::new(), |router, (path, text)| {
        let kind = match path.rsplit('.').next() {
            Some("css") => "text/css; charset=utf-8",
            Some("js") => "text/javascript; charset=utf-8",
            Some("LICENSE") => "text/plain; charset=utf-8",
            _ => "text/html; charset=utf-8",
        };
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get(async move || (headers, text)))
    })
}

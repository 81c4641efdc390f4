use std::io::{BufRead, BufReader};
use std::net::{TcpListener, TcpStream};
use std::time::Instant;

use super::*;

/// Starts a server, and returns its URL. `answer` gets each request's number and its head in lower case.
fn serve(answer: impl Fn(usize, &str, &mut TcpStream) -> io::Result<()> + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for (number, mut client) in listener.incoming().flatten().enumerate() {
            let lines =
                BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let head = Vec::from_iter(lines).join("\n").to_lowercase();
            let _ = answer(number, &head, &mut client);
        }
    });
    url
}

fn reply(client: &mut TcpStream, status: &str, body: &str) -> io::Result<()> {
    write!(client, "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}", body.len())
}

fn download(http: &Http, url: &str) -> Result<String, DownloadError> {
    let folder = tempfile::tempdir().unwrap();
    http.file(url, &folder.path().join("file"), None, &mut |_, _, _| ())?;
    Ok(fs::read_to_string(folder.path().join("file")).unwrap())
}

#[test]
fn a_busy_server_is_left_alone_for_as_long_as_it_asks() {
    for header in ["Retry-After: 2", "RateLimit: \"resolvers\";r=0;t=2"] {
        let started = Instant::now();
        let url = serve(move |number, _, client| match number {
            0 => reply(client, &format!("429 -\r\n{header}"), ""),
            _ if started.elapsed() < Duration::from_secs(2) => reply(client, "403 -", ""),
            1 => reply(client, "502 -", ""),
            _ => reply(client, "200 -", "weights"),
        });
        assert_eq!(download(&Http::new(None), &url).unwrap(), "weights");
    }
    let url = serve(|_, _, client| reply(client, "429 -\r\nRetry-After: Fri, 31 Dec 2100 23:59:59 GMT", ""));
    assert!(matches!(download(&Http::new(None), &url), Err(DownloadError::Busy { status: 429, .. })));
}

#[test]
fn a_slow_server_that_ignores_ranges_gets_one_long_connection() {
    let url = serve(|_, _, client| {
        write!(client, "HTTP/1.1 200 -\r\nContent-Length: 8\r\nConnection: close\r\n\r\nslow")?;
        std::thread::sleep(Duration::from_millis(300));
        write!(client, "link")
    });
    let http = Http { reconnect_interval: Duration::from_millis(100), ..Http::new(None) };
    assert_eq!(download(&http, &url).unwrap(), "slowlink");
}

#[test]
fn the_token_follows_a_redirect_only_within_its_host() {
    let url = serve(|_, head, client| {
        let port = client.local_addr()?.port();
        match head.split(' ').nth(1) {
            Some("/renamed") => reply(client, "307 -\r\nLocation: /file", ""),
            Some("/large") => reply(client, &format!("302 -\r\nLocation: http://localhost:{port}/file"), ""),
            _ => reply(client, "200 -", if head.contains("bearer key") { "token" } else { "anonymous" }),
        }
    });
    let answers = ["renamed", "large"]
        .map(|path| Http::new(Some("key".into())).text(&format!("{url}/{path}")).unwrap());
    assert_eq!(answers, ["token", "anonymous"]);
}

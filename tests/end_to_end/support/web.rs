//! A mock of a model hub or a package index.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

/// Serves fixed files over HTTP. A download of a large file breaks off half-way unless it asks for a
/// range, and the files of a model called `gated` get HTTP 403. One called `private` needs a token.
pub struct MockHttpServer {
    pub url: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl MockHttpServer {
    pub fn start(files: HashMap<String, Vec<u8>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server =
            Self { url: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = server.requests.clone();
        std::thread::spawn(move || {
            listener.incoming().flatten().for_each(|client| answer(client, &files, &requests))
        });
        server
    }

    /// The lines and headers of the GET requests received since the last call, in lower case.
    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

fn answer(mut client: TcpStream, files: &HashMap<String, Vec<u8>>, requests: &Mutex<Vec<String>>) {
    let lines = BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let head = lines.collect::<Vec<_>>().join("\n");
    let file = head.split([' ', '?']).nth(1).and_then(|path| files.get(path));
    let head = head.to_lowercase();
    let from =
        head.split_once("range: bytes=").and_then(|(_, rest)| rest.split('-').next()?.parse::<usize>().ok());
    let end = head
        .split_once("range: bytes=")
        .and_then(|(_, rest)| rest.lines().next()?.split('-').nth(1)?.parse::<usize>().ok());
    let (status, body) = match (file, from) {
        (None, _) if head.contains("/gated/") => (403, &[][..]),
        (Some(_), _) if head.contains("/private/") && !head.contains("bearer") => (401, &[][..]),
        (None, _) => (404, &[][..]),
        (Some(file), None) => (200, &file[..]),
        (Some(file), Some(from)) => (206, &file[from..end.map_or(file.len(), |end| file.len().min(end + 1))]),
    };
    if let Some(file) = file.filter(|_| head.starts_with("head ")) {
        let (hash, size) = (coord_blobs::Digest::of(file), file.len());
        let _ = write!(
            client,
            "HTTP/1.1 200 -\r\nETag: \"{hash}\"\r\nContent-Length: {size}\r\nConnection: close\r\n\r\n"
        );
        return;
    }
    requests.lock().unwrap().push(head);
    let sent = if status == 200 && body.len() > 100_000 { &body[..body.len() / 2] } else { body };
    let _ =
        write!(client, "HTTP/1.1 {status} -\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len());
    let _ = client.write_all(sent);
}

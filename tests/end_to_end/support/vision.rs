//! A mock of an OpenAI-compatible server with a vision model.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

/// An HTTP status, further header lines, and the body.
pub type Answer = (u16, String, Value);

pub struct MockVisionServer {
    pub url: String,
    requests: Arc<Mutex<Vec<(String, Value)>>>,
}

impl MockVisionServer {
    /// `answer` is given the number of the request, counted from 0.
    pub fn start(answer: impl Fn(usize) -> Answer + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server =
            Self { url: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = server.requests.clone();
        std::thread::spawn(move || {
            for (number, mut client) in listener.incoming().flatten().enumerate() {
                requests.lock().unwrap().push(read_request(&client));
                let (status, headers, body) = answer(number);
                let body = body.to_string();
                let length = body.len();
                let _ = write!(
                    client,
                    "HTTP/1.1 {status} -\r\n{headers}Content-Length: {length}\r\nConnection: close\r\n\r\n{body}"
                );
            }
        });
        server
    }

    pub fn completion(text: &str, finish_reason: &str) -> Answer {
        let choice =
            json!({"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason});
        (200, String::new(), json!({"choices": [choice]}))
    }

    /// The head, in lower case, and the body of each request since the last call.
    pub fn take_requests(&self) -> Vec<(String, Value)> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

fn read_request(client: &TcpStream) -> (String, Value) {
    let mut reader = BufReader::new(client);
    let lines =
        Vec::from_iter((&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()));
    let head = lines.join("\n").to_lowercase();
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap();
    (head, serde_json::from_reader(reader.take(length)).unwrap())
}

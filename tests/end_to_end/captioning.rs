//! `coord caption`, against a mock of a vision model's server.

use std::time::{Duration, Instant};

use image::{Rgb, RgbImage};
use serde_json::json;

use crate::support::{Daemon, MockVisionServer, TestDir};

fn photos(names: &[&str]) -> TestDir {
    let dir = TestDir::new();
    for (name, level) in names.iter().zip(1..) {
        let name = format!("photos/{name}");
        dir.write(&name, "");
        RgbImage::from_pixel(2048, 64, Rgb([20 * level; 3])).save(dir.path(&name)).unwrap();
    }
    dir
}

fn numbered() -> MockVisionServer {
    MockVisionServer::start(|number| {
        MockVisionServer::completion(&format!("A dog.\n\nNumber {number}."), "stop")
    })
}

#[test]
fn each_image_without_a_caption_gets_one_line() {
    let (dir, server) = (photos(&["a.png", "b.webp", "c.png", "more/d.jpg"]), numbered());
    dir.write("photos/c.txt", "my own");
    let mut command = dir.command(&format!("caption photos --url {} --model seer --trigger sks", server.url));
    // A proxy would take the images off this machine, and nothing listens on this one's port.
    command
        .env("COORD_CAPTION_KEY", "hush")
        .env("ALL_PROXY", "http://127.0.0.1:1")
        .env_remove("NO_PROXY")
        .env_remove("no_proxy");
    let output = Daemon::start(&mut command).finish().succeeded().stderr;
    assert!(output.contains("wrote 3 captions, and kept 1") && !output.contains("hush"), "{output}");
    assert_eq!(
        ["a", "b", "c", "more/d"].map(|name| dir.read(&format!("photos/{name}.txt"))),
        ["sks, A dog. Number 0.\n", "sks, A dog. Number 1.\n", "my own", "sks, A dog. Number 2.\n"]
    );
    let requests = server.take_requests();
    assert_eq!(requests.len(), 3);
    for (head, body) in requests {
        assert!(
            head.starts_with("post /v1/chat/completions ") && head.contains("authorization: bearer hush"),
            "{head}"
        );
        let image = body["messages"][0]["content"][0]["image_url"]["url"].as_str().unwrap();
        assert!(body["model"] == "seer" && image.starts_with("data:image/jpeg;base64,/9j/"));
    }

    dir.coord(&format!("caption photos --url {}", server.url)).succeeded();
    assert_eq!(server.take_requests(), []);
}

#[test]
fn an_interrupted_run_goes_on_and_overwriting_keeps_the_earlier_captions() {
    let dir = photos(&["a.png", "b.png", "c.png"]);
    ["a", "b", "c"].iter().for_each(|name| dir.write(&format!("photos/{name}.txt"), name));
    let server = MockVisionServer::start(|number| match number {
        1 => (401, String::new(), json!({"error": {"message": "the key has expired"}})),
        _ => MockVisionServer::completion(&format!("- dog\n- Dog\n- tag {number}"), "stop"),
    });
    let line = format!("caption photos --url {}/v1 --overwrite --tags --instruction Look!", server.url);
    dir.coord(&line).failed(1, &["after 1 caption", "the key has expired", "COORD_CAPTION_KEY"]);
    dir.coord(&line).succeeded();
    assert_eq!(
        ["a.txt", "b.txt", "c.txt", "a.txt.bak", "b.txt.bak"].map(|name| dir.read(&format!("photos/{name}"))),
        ["dog, tag 0\n", "dog, tag 2\n", "dog, tag 3\n", "a", "b"]
    );
    assert_eq!(server.take_requests()[0].1["messages"][0]["content"][1]["text"], "Look!");
    assert_eq!(std::fs::read_dir(dir.path("photos")).unwrap().count(), 9);
}

#[test]
fn a_busy_server_gets_the_time_that_it_asks_for_and_a_cut_off_answer_is_not_written() {
    let dir = photos(&["a.png", "b.png"]);
    let server = MockVisionServer::start(|number| match number {
        0 => (429, "Retry-After: 3\r\n".into(), json!({})),
        1 => MockVisionServer::completion("A dog that", "length"),
        _ => MockVisionServer::completion("A cat.", "stop"),
    });
    let started = Instant::now();
    let output = dir
        .coord(&format!("caption photos --url {}", server.url))
        .failed(1, &["1 image got no caption"])
        .stderr;
    assert!(started.elapsed() >= Duration::from_secs(3));
    assert!(
        output.contains("the server is busy") && output.contains("a.png: the model's answer was cut off"),
        "{output}"
    );
    assert_eq!((dir.path("photos/a.txt").exists(), &dir.read("photos/b.txt")[..]), (false, "A cat.\n"));
}

#[test]
fn images_go_only_to_the_url_that_was_named() {
    let (dir, other) = (photos(&["a.png"]), numbered());
    dir.coord("caption photos").failed(2, &["--url", "ollama pull", "llama-server"]);
    let location = format!("Location: {}/v1/chat/completions\r\n", other.url);
    let server = MockVisionServer::start(move |_| (307, location.clone(), json!({})));
    dir.coord(&format!("caption photos --url {}", server.url)).failed(1, &["do not follow a redirect"]);
    assert_eq!(other.take_requests(), []);
}

//! The requests behind the page for a new job, and their guards. Chromium tests the page itself, in tests/operations.

use std::collections::HashMap;
use std::fs;
use std::io::{Cursor, Write};

use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{Cluster, MockHttpServer, MockVisionServer, TestDir, repository, wait_for};

/// A user's browser.
struct Page {
    site: String,
    token: String,
}

impl Page {
    fn open(cluster: &mut Cluster, user: &str) -> Self {
        let token = cluster.coord(&format!("token create {user}")).succeeded().stdout.trim().into();
        Self { site: site(cluster), token }
    }

    fn call(&self, method: Method, path: &str, body: impl Into<Vec<u8>>) -> (u16, String) {
        let request = client().request(method, format!("{}/api/{path}", self.site)).bearer_auth(&self.token);
        let response = request.header("content-type", "application/json").body(body.into()).send().unwrap();
        (response.status().as_u16(), response.text().unwrap())
    }

    #[track_caller]
    fn json(&self, method: Method, path: &str, body: impl Into<Vec<u8>>) -> Value {
        let (status, text) = self.call(method, path, body);
        assert_eq!(status, 200, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    fn upload(&self, path: &str, bytes: &[u8]) -> (u16, String) {
        self.call(Method::PUT, &format!("draft/uploads/1/{}/0/{path}", bytes.len()), bytes)
    }

    fn edit(&self, edits: Value) -> Value {
        self.json(Method::PATCH, "draft", edits.to_string());
        self.json(Method::GET, "draft", "")
    }

    /// Begins a task, and returns its last state.
    fn finish(&self, path: &str, body: Value, task: &str) -> Value {
        self.json(Method::POST, path, body.to_string());
        wait_for(task, || {
            Some(self.json(Method::GET, "draft/activity", "")[task].take())
                .filter(|task| task["is_running"] == false)
        })
    }
}

fn client() -> reqwest::blocking::Client {
    reqwest::blocking::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .build()
        .unwrap()
}

fn site(cluster: &mut Cluster) -> String {
    cluster.coordinators[0].process().wait_for_stderr("is also at ")
}

fn start(options: &str) -> Cluster {
    Cluster::at(
        TestDir::new(),
        &coord_test_servers::own_loopback().to_string(),
        &format!("--http 127.0.0.1:0 {options}"),
    )
}

fn photo(number: u32) -> Vec<u8> {
    fs::read(repository(&format!("docs/examples/demo/images/{number:02}.png"))).unwrap()
}

fn zip(members: &[(&str, &[u8])]) -> Vec<u8> {
    let mut writer = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in members {
        writer.start_file(*name, zip::write::SimpleFileOptions::default()).unwrap();
        writer.write_all(bytes).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

fn captions(view: &Value) -> Value {
    view["images"].as_array().unwrap().iter().map(|image| json!([image["path"], image["caption"]])).collect()
}

#[test]
fn an_upload_and_the_edits_outlast_a_restart_and_are_one_users_own() {
    let mut cluster = start("");
    let (mut ann, bytes) = (Page::open(&mut cluster, "ann"), photo(0));
    let chunk = |page: &Page, from: usize, to: usize| {
        page.json(Method::PUT, &format!("draft/uploads/1/{}/{from}/a.png", bytes.len()), &bytes[from..to])
    };
    assert_eq!(chunk(&ann, 0, 100), 100);
    assert_eq!(
        ann.upload("set.zip", &zip(&[("b.png", &photo(1)), ("b.txt", b"zipped"), ("c.png", &photo(2))])).0,
        200
    );
    ann.edit(json!({"keys": {"train.steps": "7"}, "captions": {"set/c.png": "typed"}}));

    cluster.restart(0);
    ann.site = site(&mut cluster);
    assert_eq!(chunk(&ann, 0, 50), 100, "the answer says where to go on");
    assert_eq!(chunk(&ann, 100, bytes.len()), bytes.len());
    let view = ann.edit(json!({}));
    assert_eq!(captions(&view), json!([["a.png", null], ["set/b.png", "zipped"], ["set/c.png", "typed"]]));
    assert_eq!(view["images"][0]["file"]["sha256"], coord_blobs::Digest::of(&bytes).to_string());
    assert_eq!(view["settings"]["keys"], json!({"train.steps": "7"}));

    let bob = Page::open(&mut cluster, "bob");
    assert_eq!(bob.edit(json!({}))["files"], 0);
    assert_eq!([&ann, &bob].map(|page| page.call(Method::GET, "draft/thumbnails/a.png", "").0), [200, 404]);
}

#[test]
fn an_uploaded_model_is_offered_is_not_trained_on_and_is_removed_whole() {
    let mut cluster = start("");
    let page = Page::open(&mut cluster, "ann");
    for (name, path) in coord_model::ModelFiles::in_folder(&repository("tests/fixtures/shapes-sd")).unwrap().0
    {
        for (chunk, at) in fs::read(&path).unwrap().chunks(1 << 20).zip(0..) {
            let size = fs::metadata(&path).unwrap().len();
            page.json(Method::PUT, &format!("draft/uploads/1/{size}/{}/mine/{name}", at << 20), chunk);
        }
    }
    page.upload(
        "mine/model_index.json",
        &fs::read(repository("tests/fixtures/shapes-sd/model_index.json")).unwrap(),
    );
    page.upload("mine/example.png", &photo(1));
    page.upload("a.png", &photo(0));
    let view = page.edit(json!({"keys": {"model.base": "mine", "data.prompt": "a"}}));
    let shown = json!([view["uploaded_models"], view["problems"], view["warnings"], captions(&view)]);
    assert_eq!(shown, json!([["mine"], [], [], [["a.png", null]]]));
    assert_eq!(page.finish("draft/start", json!({}), "starting")["error"], Value::Null);

    let view = page.edit(json!({"remove": ["mine"]}));
    assert_eq!(json!([view["files"], view["problems"]]), json!([1, []]), "the cluster has that model now");
}

#[test]
fn no_request_names_a_path_on_the_server_or_a_url() {
    let (mut cluster, elsewhere) = (start(""), MockHttpServer::start(HashMap::new()));
    let page = Page::open(&mut cluster, "ann");
    cluster.dir.write("secret.txt", "hush");
    for name in ["..%2Fa.png", "a%2F..%2F..%2Fa.png", "..%5Ca.png", "a%00.png"] {
        assert_eq!(page.upload(name, &photo(0)).0, 400, "{name}");
    }
    assert_eq!(page.upload("bad.zip", &zip(&[("../../a.png", &photo(0))])).0, 400);
    // As in a zip, a leading slash means the top of the upload.
    page.upload("%2Fa.png", &photo(0));
    assert_eq!(captions(&page.edit(json!({}))), json!([["a.png", null]]));
    assert_eq!(page.call(Method::GET, "draft/thumbnails/..%2F..%2F..%2F..%2F..%2Fsecret.txt", "").0, 404);

    let (secret, model) = (cluster.dir.path("secret.txt"), repository("tests/fixtures/shapes-sd"));
    let named = [
        ("model.base", model.display().to_string()),
        ("model.base", format!("{}/owner/model/resolve/main/a.safetensors", elsewhere.url)),
        ("data.images", repository("docs/examples/demo/images").display().to_string()),
        ("data.images", "../../../../..".into()),
        ("data.templates", secret.display().to_string()),
        ("samples.file", "../../../../../secret.txt".into()),
    ];
    for (key, text) in named {
        let view = page.edit(json!({"reset_settings": true, "keys": {"data.prompt": "a", key: text}}));
        let is_refused = view["problems"].as_array().unwrap().iter().any(|problem| problem["key"] == key);
        assert!(is_refused && !view.to_string().contains("hush"), "{view:#}");
        assert!(page.finish("draft/start", json!({}), "starting")["error"].is_string());
    }
    let asked = json!({"url": elsewhere.url}).to_string();
    assert!(page.call(Method::POST, "draft/captions", asked).1.contains("--caption-url"));
    assert_eq!((elsewhere.take_requests(), cluster.coord("jobs --json").json()), (vec![], json!([])));
}

#[test]
fn another_site_cannot_use_a_browsers_session() {
    let mut cluster = start("");
    let (page, job) = (Page::open(&mut cluster, "ann"), cluster.detach("job", "steps = 1"));
    let sign_in = |from: &str| {
        let request = client().post(format!("{}/login", page.site)).header("sec-fetch-site", from);
        request
            .header("content-type", "application/x-www-form-urlencoded")
            .body(format!("token={}", cluster.dir.read("server/admin.token").trim()))
            .send()
            .unwrap()
    };
    assert_eq!(sign_in("cross-site").status(), 403);
    let cookie = sign_in("same-origin").headers()["set-cookie"].to_str().unwrap().to_owned();
    assert!(cookie.contains("HttpOnly") && cookie.contains("SameSite=Strict"));
    let cancel = |headers: &[(&str, &str)]| {
        let request = client()
            .post(format!("{}/api/actions", page.site))
            .header("cookie", &cookie)
            .header("content-type", "application/json");
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        request.body(json!({"action": "cancel", "job": job}).to_string()).send().unwrap().status()
    };
    assert_eq!([cancel(&[]), cancel(&[("x-coord-page", "1"), ("sec-fetch-site", "same-site")])], [403; 2]);
    assert_eq!(cluster.status(&job)["state"], "queued");
    assert_eq!(cancel(&[("x-coord-page", "1"), ("sec-fetch-site", "same-origin")]), 200);
}

#[test]
fn the_browser_has_the_roles_and_limits_of_grpc() {
    let mut cluster = start("--max-store 64MiB");
    let (page, job) = (Page::open(&mut cluster, "ann"), cluster.detach("job", "steps = 1"));
    let of_others =
        ["pause", "cancel", "remove", "resume"].map(|action| json!({"action": action, "job": job}));
    let for_admins = [
        json!({"action": "add_machine", "name": "rig"}),
        json!({"action": "revoke", "token": "agent"}),
        json!({"action": "drain", "agent": "rig", "undo": false}),
    ];
    for action in of_others.iter().chain(&for_admins) {
        assert_eq!(page.call(Method::POST, "actions", action.to_string()).0, 403, "{action}");
    }
    assert_eq!(page.call(Method::GET, "tokens", "").0, 403);
    assert_eq!(page.call(Method::PUT, "draft/uploads/1/1000000000/0/large.png", "a").0, 507);

    page.upload("a.png", &photo(0));
    let model = &page.edit(json!({}))["models"][0]["id"];
    page.edit(json!({"keys": {"model.base": model, "data.prompt": "a", "cluster.priority": "1"}}));
    let task = page.finish("draft/start", json!({}), "starting");
    assert!(task["error"].as_str().unwrap().contains("takes an admin's token"), "{task}");
}

#[test]
fn captions_are_generated_only_for_images_without_one() {
    let server = MockVisionServer::start(|_| MockVisionServer::completion("A <b>ball</b>.", "stop"));
    let mut cluster = start(&format!("--caption-url {} --caption-model seer", server.url));
    let page = Page::open(&mut cluster, "ann");
    page.upload("a.png", &photo(0));
    page.upload("b.png", &photo(1));
    page.upload("c.png", &photo(2));
    page.upload("c.txt", b"caf\xe9");
    page.edit(json!({"captions": {"a.png": "typed"}}));
    assert_eq!(page.finish("draft/captions", json!({"trigger": "sks"}), "captioning")["done"], 1);
    assert_eq!(
        captions(&page.edit(json!({"keys": {"data.encoding": "windows-1252"}}))),
        json!([["a.png", "typed"], ["b.png", "sks, A <b>ball</b>."], ["c.png", "café"]])
    );
    assert_eq!(server.take_requests()[0].1["model"], "seer");
}

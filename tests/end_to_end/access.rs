//! Authentication and authorisation.

use std::fs;
use std::sync::mpsc;

use coord_blobs::Blob;
use coord_proto::v1::{GetRequest, JobRequest, ListJobsRequest};
use coord_proto::worker::command;
use coord_proto::{ConnectError, Connection, Fingerprint, Token, connect};
use tonic::{Code, Request};

use crate::support::{Cluster, Daemon, ENDLESS, PAIR, ProxyEvent, TrainerProxy, repository, wait_for};

/// Creates a token, and also writes it to NAME.token.
fn create(cluster: &Cluster, name: &str, role: &str) -> Token {
    let text = cluster.coord(&format!("token create {name} --role {role}")).succeeded().stdout;
    cluster.dir.write(&format!("{name}.token"), &text);
    text.parse().unwrap()
}

/// Every RPC in the .proto files, so that a new one cannot be missed, plus health and reflection.
fn every_call() -> Vec<String> {
    let names = ["v1", "worker/v1"]
        .into_iter()
        .flat_map(|folder| fs::read_dir(repository(&format!("proto/coord/{folder}"))).unwrap());
    let files =
        protox::compile(names.map(|entry| entry.unwrap().path()), [repository("proto")]).unwrap().file;
    let services =
        files.iter().flat_map(|file| file.service.iter().map(move |service| (file.package(), service)));
    let calls = services.flat_map(|(package, service)| {
        service.method.iter().map(move |method| format!("{package}.{}/{}", service.name(), method.name()))
    });
    let standard = [
        "health.v1.Health/Check",
        "reflection.v1.ServerReflection/ServerReflectionInfo",
        "reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    ];
    calls.chain(standard.map(|call| format!("grpc.{call}"))).collect()
}

/// Calls an RPC with one empty message. An authorised call may still reject that message, or wait for a peer.
async fn admission(connection: &Connection, call: &str) -> &'static str {
    let mut client = tonic::client::Grpc::new(connection.link());
    client.ready().await.unwrap();
    let (path, codec) = (format!("/{call}").parse().unwrap(), tonic_prost::ProstCodec::<(), ()>::default());
    match client
        .streaming(Request::new(tokio_stream::once(())), path, codec)
        .await
        .map_err(|status| status.code())
    {
        Err(Code::Unauthenticated) => "unknown",
        Err(Code::PermissionDenied) => "denied",
        Ok(_) | Err(Code::InvalidArgument | Code::NotFound | Code::FailedPrecondition) => "in",
        Err(other) => panic!("{call}: {other:?}"),
    }
}

#[tokio::test]
async fn every_call_and_page_is_open_to_exactly_its_roles() {
    let mut cluster = Cluster::at(crate::support::TestDir::new(), "127.0.0.1", "--http 127.0.0.1:0");
    let site = cluster.coordinators[0].process().wait_for_stderr("is also at ");
    let [admin, user, agent, revoked] =
        [("boss", "admin"), ("ann", "user"), ("rig", "agent"), ("gone", "admin")]
            .map(|(name, role)| create(&cluster, name, role));
    cluster.coord("token revoke gone").succeeded();
    let tokens = [admin.clone(), user, agent, revoked, Token { secret: String::new(), ..admin.clone() }];

    let calls = every_call();
    assert!(calls.len() >= 25);
    for call in calls {
        let expected = match call.split_once('/').unwrap() {
            ("coord.v1.Jobs" | "coord.v1.Rentals", _) | (_, "ListAgents") => ["in", "in", "denied"],
            ("coord.v1.Tokens", _) | (_, "Drain") => ["in", "denied", "denied"],
            ("coord.worker.v1.Agents", _) => ["in", "denied", "in"],
            ("coord.worker.v1.Relay", _) => ["denied"; 3],
            (service, _) if service == "coord.v1.Blobs" || service.starts_with("grpc.") => ["in"; 3],
            _ => panic!("{call} has no row here"),
        };
        for (token, expected) in tokens.iter().zip(expected.into_iter().chain(["unknown"; 2])) {
            assert_eq!(admission(&connect(token).await.unwrap(), &call).await, expected, "{call}");
        }
    }

    let browser = reqwest::Client::builder().no_proxy().build().unwrap();
    for (page, found) in [
        ("", 200),
        ("app.js", 200),
        ("metrics", 200),
        ("api/overview", 200),
        ("api/schema", 200),
        ("api/draft", 200),
        ("api/draft/activity", 200),
        ("api/draft/thumbnails/a.png", 404),
        ("api/jobs/0", 404),
        ("api/jobs/0/settings", 404),
        ("api/jobs/0/files/a.png", 404),
    ] {
        for (token, expected) in tokens.iter().zip([found, found, 403, 401, 401]) {
            assert_eq!(
                browser
                    .get(format!("{site}/{page}"))
                    .bearer_auth(&token.secret)
                    .send()
                    .await
                    .unwrap()
                    .status(),
                expected,
                "{page}"
            );
        }
    }
    assert!(matches!(
        connect(&Token { authority: Fingerprint([0; 32]), ..admin }).await,
        Err(ConnectError::WrongCluster(_))
    ));
}

#[tokio::test]
async fn users_change_only_their_own_jobs_and_agents_read_only_theirs() {
    let mut cluster = Cluster::start();
    let tokens = [("ann", "user"), ("bob", "user"), ("rig", "agent"), ("idle", "agent")]
        .map(|(name, role)| create(&cluster, name, role));
    let dir = &cluster.dir;
    let by = |user: &str, line: &str| dir.coord(&format!("{line} --token-file {user}.token"));
    let rig = Daemon::agent(&mut dir.command(
        "agent --name rig --data-dir rig --device cpu --threads 1 --duty 15% --token-file rig.token",
    ));
    dir.job("job", ENDLESS);
    let anns = by("ann", "submit job.toml --detach").succeeded().stdout.trim().to_owned();
    cluster.wait_for_progress(&anns);
    for change in ["cancel", "pause", "resume", "rm"] {
        by("bob", &format!("{change} {anns}")).failed(1, &["belongs to ann"]);
    }
    by("bob", "submit job.toml --detach").succeeded();
    assert_eq!(
        ["ann", "bob"].map(|user| by(user, "status job --json").json()["owner"].clone()),
        ["ann", "bob"]
    );
    by("bob", "cancel job").succeeded();
    dir.job("urgent", "[cluster]\npriority = 1");
    by("bob", "submit urgent.toml --detach").failed(2, &["takes an admin's token"]);

    let [ann, bob, working, idle] =
        futures::future::join_all(tokens.iter().map(async |token| connect(token).await.unwrap()))
            .await
            .try_into()
            .ok()
            .unwrap();
    let manifest = ann.jobs().get_job(JobRequest { job: anns.clone() }).await.unwrap().into_inner().manifest;
    let read = async |agent: &Connection, blob| {
        agent
            .blobs()
            .get(GetRequest { blob, offset: 0 })
            .await
            .map_or_else(|status| status.code(), |_| Code::Ok)
    };
    assert_eq!(
        [read(&working, manifest.clone()).await, read(&idle, manifest.clone()).await],
        [Code::Ok, Code::PermissionDenied]
    );
    assert_eq!(read(&working, Some(Blob::of(b"another's").into())).await, Code::PermissionDenied);

    let flood = futures::future::join_all(
        (0..3000).map(async |_| bob.jobs().list_jobs(ListJobsRequest {}).await.err()),
    )
    .await;
    assert!(flood.iter().flatten().any(|status| status.code() == Code::ResourceExhausted));
    by("ann", "jobs").succeeded();

    // Revoking a token must end the streams that these two processes have open.
    let follower = dir.start("logs job --follow --token-file ann.token");
    wait_for("the log", || follower.stdout().contains("rig/cpu").then_some(()));
    for (name, process) in [("ann", follower), ("rig", rig)] {
        cluster.coord(&format!("token revoke {name}")).succeeded();
        process.finish().failed(1, &["revoked"]);
    }
    cluster.coord("token revoke admin").failed(2, &["the only admin token"]);

    let output = cluster.coordinators[0].process().stderr();
    cluster.restart(0);
    let listed = cluster.coord("token list --json").json();
    let mut names =
        Vec::from_iter(listed.as_array().unwrap().iter().map(|token| token["name"].as_str().unwrap()));
    names.sort_unstable();
    assert_eq!(names, ["admin", "agent", "bob", "idle"]);
    let stored =
        String::from_utf8_lossy(&fs::read(cluster.dir.path("server/coord.redb")).unwrap()).into_owned();
    assert!(tokens.iter().all(|token| {
        [&output, &stored, &listed.to_string()].iter().all(|text| !text.contains(&token.secret))
    }));
}

#[test]
fn a_second_token_of_the_same_name_is_refused_until_the_first_is_revoked() {
    let cluster = Cluster::start();
    create(&cluster, "ann", "user");
    cluster.coord("token create ann --role agent").failed(2, &["exists already", "coord token revoke ann"]);
    cluster.coord("token revoke ann").succeeded();
    create(&cluster, "ann", "user");
}

#[test]
fn an_agents_name_belongs_to_one_token() {
    let mut cluster = Cluster::start();
    let agent = |cluster: &Cluster, name: &str, token: &str| {
        cluster.dir.start(&format!("agent --name {name} --device cpu --threads 1 --token-file {token}.token"))
    };
    let assert_refused = |agent: Daemon| {
        wait_for("an answer", || {
            ["connected to", "error"].into_iter().find(|words| agent.stderr().contains(words))
        });
        assert!(!agent.stderr().contains("connected to"));
        agent.finish().failed(1, &["belongs to another token", "--name"]);
    };
    drop(cluster.agent("home", ""));
    create(&cluster, "rented", "agent");
    cluster.restart(0);
    assert_refused(agent(&cluster, "home", "rented"));
    assert_refused(agent(&cluster, "rented", "server/agent"));

    // A machine moves to a token of its own, and a revoked token's names stay reserved.
    create(&cluster, "home", "agent");
    agent(&cluster, "home", "home").wait_for_stderr("connected to ");
    cluster.coord("token revoke home").succeeded();
    assert_refused(agent(&cluster, "home", "rented"));
}

#[tokio::test]
async fn a_revoked_agents_ticket_is_no_other_members_and_no_longer_opens_the_relay() {
    let cluster = Cluster::start();
    let token = create(&cluster, "rented", "agent");
    let (sender, opened) = mpsc::channel();
    let proxy = TrainerProxy::default();
    proxy.set_hook(move |_, event| {
        if let ProxyEvent::Command(command::Body::Open(open)) = event {
            sender.send(open.ticket.clone().unwrap()).unwrap();
        }
    });
    let _home = proxy.agent(&cluster, "home", "--duty 15%");
    fs::copy(cluster.dir.path("rented.token"), cluster.dir.path("server/agent.token")).unwrap();
    let _rented = proxy.agent(&cluster, "rented", "--duty 15%");
    let job = cluster.detach("job", PAIR);
    cluster.wait_for_workers(&job, &["home", "rented"]);
    let tickets = [(); 2].map(|()| opened.recv().unwrap());
    assert_ne!(tickets[0].key, tickets[1].key);

    cluster.coord("token revoke rented").succeeded();
    cluster.wait_for_workers(&job, &["home"]);
    cluster.wait_for_progress(&job);
    let mut refused = 0;
    for ticket in tickets {
        let connection = connect(&Token { secret: ticket.relay_secret, ..token.clone() }).await.unwrap();
        refused += u32::from(admission(&connection, "coord.v1.Jobs/ListJobs").await == "unknown");
    }
    assert_eq!(refused, 1);
    cluster.assert_nothing_redone(&job);
}

//! A real coordinator's relay, transfers and refusals.
#![allow(clippy::unwrap_used)]

use coord_blobs::{Blob, BlobFolder, Remote, TransferError};
use coord_collective::{Collective, Mesh, Route, TicketIssuer};
use coord_coordinator::{Config, Coordinator, Role};
use coord_proto::v1::SubmitRequest;
use coord_proto::worker::{FromAgent, Hello, from_agent};
use coord_proto::{Token, connect};
use coord_step::MemberId;
use futures::future::join_all;
use futures::stream;
use tonic::Code;

struct Server {
    folder: tempfile::TempDir,
    blobs: BlobFolder,
    admin: Token,
    trainer: Token,
}

async fn server() -> Server {
    let folder = tempfile::tempdir().unwrap();
    let blobs = BlobFolder::open(folder.path().join("blobs")).unwrap();
    let (listen, data_dir) = (([127, 0, 0, 1], 0).into(), folder.path().into());
    let config = Config {
        listen,
        advertise: vec![],
        data_dir,
        blobs: blobs.clone(),
        archive: None,
        max_store_bytes: u64::MAX,
        embedded: false,
        http: None,
        secret_prefix: None,
        drafts: Default::default(),
        renting: Default::default(),
        pools: Vec::new(),
    };
    let mut coordinator = Coordinator::open(config).await.unwrap();
    let [admin, trainer] = [Role::Admin, Role::Trainer].map(|role| coordinator.temporary_token(role));
    tokio::spawn(coordinator.serve());
    Server { folder, blobs, admin, trainer }
}

#[tokio::test]
async fn members_that_cannot_reach_each_other_reduce_through_the_relay() {
    let server = server().await;
    let issuer = TicketIssuer::new().unwrap();
    let members = [0, 1, 2].map(MemberId);
    let reduce = async |me: MemberId| {
        // No member is told where any other listens.
        let mesh =
            Mesh::listen(me, &issuer.issue(me).unwrap(), true, Some(server.trainer.clone())).await.unwrap();
        let route = Route { ring: vec![0, 1, 2], ..Default::default() };
        let (mut collective, relayed) = Collective::form(&mesh, &route, false, None).await.unwrap();
        let mut total: Vec<_> = (0..300_000).map(|at| (at * (me.0 + 1)) as f32).collect();
        collective.all_reduce_on_host(1, &mut total).await.unwrap();
        (relayed, total, collective)
    };
    for (relayed, total, _) in join_all(members.map(reduce)).await {
        assert_eq!(relayed.len(), 2);
        assert!(total.iter().zip(0..).all(|(&value, at)| value == (6 * at) as f32));
    }
}

#[tokio::test]
async fn transfers_resume_and_refuse_a_file_that_has_changed() {
    let server = server().await;
    let remote = Remote(connect(&server.admin).await.unwrap());
    let bytes: Vec<u8> = (0..3_000_000u32).map(|at| (at % 251) as u8).collect();
    let (blob, file) = (Blob::of(&bytes), server.folder.path().join("file"));
    let upload = || remote.upload(vec![(blob, file.clone())], &|_, _| ());

    std::fs::write(&file, vec![0; bytes.len()]).unwrap();
    assert!(matches!(upload().await, Err(TransferError::Remote(status)) if status.code() == Code::DataLoss));

    // The first try breaks off after a third. The second has only the rest right, so it can
    // succeed only by resuming.
    std::fs::write(&file, &bytes[..1_000_000]).unwrap();
    assert!(upload().await.is_err() && !server.blobs.contains(&blob));
    std::fs::write(&file, [&[0; 1_000_000], &bytes[1_000_000..]].concat()).unwrap();
    upload().await.unwrap();

    remote.download(&blob, &file, &|_, _| ()).await.unwrap();
    assert!(std::fs::read(&file).unwrap() == bytes);
}

#[tokio::test]
async fn nonsense_from_a_client_or_an_agent_is_refused_in_words() {
    let server = server().await;
    let connection = connect(&server.admin).await.unwrap();
    let manifest = Some(server.blobs.put(br#"{"format": 1, "name": "../x"}"#).unwrap().into());
    let status =
        connection.jobs().submit(SubmitRequest { manifest, ..Default::default() }).await.unwrap_err();
    assert!(
        status.code() == Code::InvalidArgument && status.message().contains("a name becomes"),
        "{status}"
    );

    let hello = from_agent::Body::Hello(Hello { protocol: 999, ..Default::default() });
    let status =
        connection.agents().attach(stream::iter([FromAgent { body: Some(hello) }])).await.unwrap_err();
    assert!(status.message().contains("speaks protocol 999"), "{status}");
}

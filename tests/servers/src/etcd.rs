//! An etcd cluster on loopback.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use coord_collective::Authority;
use serde_json::Value;
use tempfile::TempDir;

use crate::{Server, free_address, wait_for};

pub struct Etcd {
    pub members: Vec<Server>,
    pub urls: Vec<String>,
    control_options: Vec<String>,
    folder: TempDir,
}

impl Etcd {
    pub fn start(members: usize) -> Self {
        Self::launch(members, false)
    }

    /// One member that requires TLS, a client certificate, and the password `hush` of the user
    /// `coord`, who may write only under `/coord/`. See [`Self::path`] for `ca.pem`, `client.pem` and `client.key`.
    pub fn with_tls_and_password() -> Self {
        let mut etcd = Self::launch(1, true);
        let setup = [
            "user add root:root",
            "user add coord:hush",
            "role add coord",
            "role grant-permission coord readwrite /coord/ --prefix",
            "user grant-role coord coord",
            "auth enable",
        ];
        setup.into_iter().for_each(|line| drop(etcd.control(line).unwrap()));
        etcd.control_options.push("--user=root:root".into());
        etcd
    }

    fn launch(count: usize, is_encrypted: bool) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let addresses: Vec<_> = (0..count).map(|_| [free_address(), free_address()]).collect();
        let scheme = if is_encrypted { "https" } else { "http" };
        let urls: Vec<_> = addresses.iter().map(|[client, _]| format!("{scheme}://{client}")).collect();
        let peers: Vec<_> =
            addresses.iter().zip(0..).map(|([_, peer], at)| format!("m{at}=http://{peer}")).collect();
        let mut etcd = Self { members: Vec::new(), urls, control_options: Vec::new(), folder };
        let mut tls = "";
        if is_encrypted {
            let authority = Authority::new("etcd").unwrap();
            fs::write(etcd.path("ca.pem"), authority.0.pem()).unwrap();
            for (file, name) in [("server", addresses[0][0].ip().to_string()), ("client", "client".into())] {
                let (certificate, key) = authority.certify(&name).unwrap();
                fs::write(etcd.path(&format!("{file}.pem")), certificate.pem()).unwrap();
                fs::write(etcd.path(&format!("{file}.key")), key.serialize_pem()).unwrap();
            }
            tls = "--cert-file=server.pem --key-file=server.key --trusted-ca-file=ca.pem --client-cert-auth";
            etcd.control_options =
                ["--cacert=ca.pem", "--cert=client.pem", "--key=client.key"].map(Into::into).into();
        }
        for (at, [_, peer]) in addresses.iter().enumerate() {
            let (url, peers) = (&etcd.urls[at], peers.join(","));
            let line = format!(
                "--name=m{at} --listen-client-urls={url} --advertise-client-urls={url} --listen-peer-urls=http://{peer} \
                 --initial-advertise-peer-urls=http://{peer} --initial-cluster={peers} {tls}"
            );
            let mut command = Command::new("etcd");
            command.args(line.split_whitespace()).current_dir(&etcd.folder).env("NO_PROXY", "*");
            etcd.members.push(Server::new(command, &etcd.path(&format!("m{at}.log"))));
        }
        etcd.wait_until_healthy();
        etcd
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn wait_until_healthy(&mut self) {
        wait_for("etcd", || {
            self.members.iter_mut().for_each(Server::assert_alive);
            self.control("endpoint health").ok()
        });
    }

    /// The index of the leading member.
    pub fn leader(&self) -> usize {
        wait_for("etcd's leader", || {
            let statuses: Vec<Value> =
                serde_json::from_str(&self.control("endpoint status -w json").ok()?).ok()?;
            let leader = statuses
                .iter()
                .find(|one| one["Status"]["leader"] == one["Status"]["header"]["member_id"])?;
            self.urls.iter().position(|url| leader["Endpoint"] == **url)
        })
    }

    /// Runs `etcdctl`. Returns its standard output, or its standard error if it fails.
    pub fn control(&self, line: &str) -> Result<String, String> {
        self.control_through(&self.urls.join(","), line)
    }

    pub fn control_through(&self, urls: &str, line: &str) -> Result<String, String> {
        let mut command = Command::new("etcdctl");
        command.arg(format!("--endpoints={urls}")).args(&self.control_options).args(line.split(' '));
        let output = command.current_dir(&self.folder).env("NO_PROXY", "*").output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }
}

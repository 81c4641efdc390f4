use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Command;

use tempfile::TempDir;

use crate::{Server, free_address, wait_for};

const KEYS: [&str; 2] = ["tester", "tester-secret"];

/// MinIO, with one bucket.
pub struct S3 {
    pub server: Server,
    address: SocketAddr,
    folder: TempDir,
}

impl S3 {
    pub const URL: &str = "s3://bucket/coord";

    pub fn start() -> Self {
        let (folder, address) = (tempfile::tempdir().unwrap(), free_address());
        fs::create_dir_all(folder.path().join("data/bucket")).unwrap();
        let mut command = Command::new("minio");
        command.args(["server", "--address", &address.to_string(), "data"]).current_dir(&folder);
        command
            .envs([("MINIO_ROOT_USER", KEYS[0]), ("MINIO_ROOT_PASSWORD", KEYS[1])])
            .env("HOME", folder.path());
        command.envs([("MINIO_BROWSER", "off"), ("MINIO_UPDATE", "off"), ("MINIO_CI_CD", "on")]);
        let mut s3 = Self { server: Server::new(command, &folder.path().join("log")), address, folder };
        s3.wait_until_ready();
        s3
    }

    pub fn wait_until_ready(&mut self) {
        wait_for("MinIO", || {
            self.server.assert_alive();
            let (mut socket, mut answer) = (TcpStream::connect(self.address).ok()?, String::new());
            write!(socket, "GET /minio/health/cluster HTTP/1.0\r\nHost: {}\r\n\r\n", self.address).ok()?;
            socket.read_to_string(&mut answer).ok()?;
            answer.contains(" 200 ").then_some(())
        });
    }

    /// The environment variables that a client needs.
    pub fn variables(&self) -> [(&'static str, String); 4] {
        [
            ("AWS_ENDPOINT_URL", format!("http://{}", self.address)),
            ("AWS_ACCESS_KEY_ID", KEYS[0].into()),
            ("AWS_SECRET_ACCESS_KEY", KEYS[1].into()),
            ("NO_PROXY", "*".into()),
        ]
    }

    /// The names of the objects under [`Self::URL`], each of which MinIO keeps as a folder.
    pub fn objects(&self) -> Vec<String> {
        let entries = fs::read_dir(self.folder.path().join("data/bucket/coord")).into_iter().flatten();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }
}
